"""Random actions, for trying a connection."""

import functools
from dataclasses import dataclass

import numpy as np

from plugrl_protocol.seeds import uniform
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import Actor, Arrays, EnvDescription, Inputs, Policy
from plugrl_server.policy.configs import DummyPolicyConfig, metadata_of

_USUAL_DIM = 7


class RandomActor(Actor):
    inputs = Inputs()

    def __init__(self, space: ActionSpace, horizon: int) -> None:
        self.horizon, self._space = horizon, space
        low, high = space.bounds()
        # An open side gets the bound nearest to -1 or 1 that leaves room.
        low = np.where(np.isfinite(low), low, np.minimum(-1, high - 2))
        high = np.where(np.isfinite(high), high, np.maximum(1, low + 2))
        self.row_bytes = self.inputs.row_bytes(horizon, space)
        self._low, self._width = low, high - low + space.discrete

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        space = self._space
        noise = uniform(keys, self.horizon * space.size).reshape(-1, self.horizon, *space.shape)
        chunk = (self._low + self._width * noise).swapaxes(0, 1)
        return np.floor(chunk).astype(np.int64) if space.discrete else chunk.astype(np.float32), {}


@dataclass
class DummyPolicy(Policy):
    """Having no weights, it serves clients with any action spaces side by side."""

    config: DummyPolicyConfig

    def actor_for(self, env: EnvDescription) -> RandomActor:
        config = self.config
        space = env.actions_for(config.name, config.action_dim, _USUAL_DIM, config.discrete)
        if config.discrete and not space.discrete:
            raise env.misfit(config.name, "the server has --policy.discrete")
        return _shared_actor(space, config.action_horizon)

    def metadata(self) -> dict[str, object]:
        return metadata_of(self.config) | {"device": "cpu", "action_selection": "sampled"}

    def fingerprint(self) -> bytes:
        return repr(self.config).encode()


# Requests are batched by actor, so clients with equal spaces get the same one.
_shared_actor = functools.lru_cache(maxsize=64)(RandomActor)

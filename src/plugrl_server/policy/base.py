"""What the serving code needs of a policy."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plugrl_protocol.errors import Refusal
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import all_of
from plugrl_protocol.spaces import ActionSpace

Arrays = dict[str, np.ndarray]
STATE = "state"
ENV, START, TICKET = "env", "start", "ticket"
"""A number for the env, whether its episode has just begun, and that episode's ticket."""
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Inputs:
    """The parts of an observation that a policy sees."""

    states: dict[str, int] = field(default_factory=dict)
    """Their sizes, in the order in which they are joined."""
    images: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @staticmethod
    def of(observation: Observation) -> "Inputs":
        states, images = observation.states, observation.images
        sizes = {key: math.prod(states[key].shape[1:]) for key in sorted(states)}
        return Inputs(sizes, {key: images[key].shape[1:] for key in sorted(images)})

    @property
    def state_size(self) -> int:
        return sum(self.states.values())

    def row_bytes(self, horizon: int, space: ActionSpace) -> int:
        seen = 4 * self.state_size + sum(map(math.prod, self.images.values()))
        return max(seen, 8 * horizon * space.size)

    def select(self, observation: Observation) -> Arrays:
        """Images under `image/<key>`, and all states as one float32 array under `STATE`."""
        selected = {}
        for key, shape in self.images.items():
            image = observation.images.get(key)
            if image is None or image.shape[1:] != shape:
                raise self._misfit(observation)
            selected[f"image/{key}"] = image
        parts = []
        for key, size in self.states.items():
            state = observation.states.get(key)
            if state is None or math.prod(state.shape[1:]) != size:
                raise self._misfit(observation)
            parts.append(state if state.ndim == 2 else state.reshape(len(state), size))
        if parts:
            state = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            selected[STATE] = state = state.astype(_FLOAT32)
            if not all_of(np.isfinite(state)):
                raise Refusal(f"A state ({', '.join(self.states)}) is not finite as float32")
        return selected

    def _misfit(self, observation: Observation) -> Refusal:
        return Refusal(
            f"The policy does not fit the env: it takes {self}, but got {Inputs.of(observation)}"
        )

    def __str__(self) -> str:
        parts = [f"state {key!r} of {size} numbers" for key, size in self.states.items()]
        parts += [f"image {key!r} of shape {shape}" for key, shape in self.images.items()]
        return " and ".join(parts) or "no states or images"


@dataclass(frozen=True)
class EnvDescription:
    """What a connection's first `infer` shows."""

    name: str
    sample: Observation
    action_space: ActionSpace | None
    """None if the client announces none."""

    @property
    def inputs(self) -> Inputs:
        return Inputs.of(self.sample)

    def misfit(self, policy: str, reason: str) -> Refusal:
        takes = f", which takes {self.action_space}" if self.action_space else ""
        return Refusal(f"{policy} does not fit {self.name}{takes}: {reason}")

    def actions_for(
        self, policy: str, action_dim: int | None, usual_dim: int, discrete: bool
    ) -> ActionSpace:
        """The announced space, held against `--policy.action-dim`, or else the assumed one."""
        if self.action_space is None:
            return ActionSpace.assumed(action_dim or usual_dim, discrete)
        if action_dim not in (None, self.action_space.dim):
            raise self.misfit(policy, f"the server has --policy.action-dim {action_dim}")
        return self.action_space


class Actor:
    """Acts for all the clients that share it, in one batch."""

    inputs: Inputs
    horizon: int
    row_bytes: int
    """Of one env's inputs or its chunk, whichever is larger."""
    knows_rows = False
    """Whether its inputs should also say who each row is, under `ENV` and `START`."""
    knows_tickets = False
    """The same for `TICKET`."""
    is_stateful = False

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """From n rows and their noise keys, actions `[horizon, n, *shape]` and n rows of notes."""
        raise NotImplementedError

    def forget(self, envs: np.ndarray) -> None:
        """These values of `ENV` will not come again."""


class Policy:
    """What a `PolicyConfig` starts."""

    model: Any = None
    """The weights and the network, if there is something to train."""

    def actor_for(self, env: EnvDescription) -> Actor:
        """Raises a `Refusal` if the env does not fit."""
        raise NotImplementedError

    def forget_shape(self) -> None:
        """Let the next client size the policy, as the one that did has left nothing behind."""

    def metadata(self) -> dict[str, object]:
        raise NotImplementedError

    def fingerprint(self) -> bytes:
        """Equal only for policies that act alike."""
        raise NotImplementedError

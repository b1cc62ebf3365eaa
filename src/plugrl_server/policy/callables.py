"""Serves any callable from an observation map to chunks of actions."""

import secrets
from dataclasses import dataclass

import numpy as np

from plugrl_protocol.errors import PlugRLError, Refusal
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import ENV, START, Actor, Arrays, EnvDescription, Inputs, Policy
from plugrl_server.policy.configs import CallableConfig, metadata_of
from plugrl_server.policy.targets import asked_for

_ABOUT_ROWS = {"env_ids": ENV, "episode_starts": START}
_OPTIONAL = (*_ABOUT_ROWS, "seeds", "action_space")
_LONGEST_TEXT = 2**14
"""Each row of a batch takes the room of its longest text."""


def _by_name(observation: Observation) -> Arrays:
    images = {f"image/{key}": x for key, x in observation.images.items()}
    return images | {f"state/{key}": x for key, x in observation.states.items()}


@dataclass(frozen=True)
class WholeInputs(Inputs):
    """All that an env first showed, with its own shapes and types, and the text."""

    layout: tuple[tuple[str, tuple[int, ...], str], ...] = ()

    def select(self, observation: Observation) -> Arrays:
        shapes = {name: shape for name, shape, _ in self.layout}
        selected = {name: x for name, x in _by_name(observation).items() if name in shapes}
        if {name: x.shape[1:] for name, x in selected.items()} != shapes:
            raise self._misfit(observation)
        for name, _, dtype in self.layout:
            if not np.can_cast((x := selected[name]).dtype, dtype, "same_kind"):
                raise Refusal(f"The {name.replace('/', ' ', 1)} changed from {dtype} to {x.dtype}")
            selected[name] = x = x.astype(dtype, copy=False)
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                raise Refusal(f"The {name.replace('/', ' ', 1)} is not finite")
        text = np.array("" if observation.text is None else observation.text, object)
        if max(map(len, text.flat), default=0) > _LONGEST_TEXT:
            raise Refusal(f"A text is longer than {_LONGEST_TEXT:,} characters")
        return selected | {"text": text}


class CallableActor(Actor):
    def __init__(self, policy: "CallablePolicy", inputs: Inputs, space: ActionSpace | None) -> None:
        self.inputs, self._space, self._policy = inputs, space, policy
        self.horizon = 1
        """The longest chunk so far."""
        longest = policy.config.action_horizon or 1
        self.row_bytes = inputs.row_bytes(longest, space or ActionSpace.assumed(1, False))
        self.knows_rows = self.is_stateful = bool(policy.asks_for & _ABOUT_ROWS.keys())

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        # Copies, which the callable is free to change or keep.
        parts = [(*name.partition("/")[::2], x) for name, x in inputs.items()]
        observation = {
            "images": {key: x.copy() for kind, key, x in parts if kind == "image"},
            "states": {key: x.copy() for kind, key, x in parts if kind == "state"},
            "text": inputs["text"].astype(str),
        }
        more = {name: inputs[key].copy() for name, key in _ABOUT_ROWS.items() if key in inputs}
        more |= {"seeds": keys.copy(), "action_space": self._space}  # type: ignore[dict-item]
        policy = self._policy
        try:
            given = policy.call(observation, **{name: more[name] for name in policy.asks_for})
        except (PlugRLError, SystemExit) as error:  # These would end the server, or be sent on.
            raise RuntimeError(f"{policy.config.name} raised {error!r}") from error
        chunk = self._checked(np.asarray(given), len(keys))[:, : policy.config.action_horizon]
        self.horizon = max(self.horizon, chunk.shape[1])
        return chunk.swapaxes(0, 1), {}

    def forget(self, envs: np.ndarray) -> None:
        if forget := getattr(self._policy.call, "forget", None):
            forget(envs)

    def _checked(self, actions: np.ndarray, count: int) -> np.ndarray:
        space, name = self._space, self._policy.config.name
        has_axes = actions.ndim >= 2 and len(actions) == count and actions.shape[1] > 0
        if not has_axes or (space and actions.shape[2:] != space.shape):
            wanted = ", ".join(map(str, [count, "horizon", *(space.shape if space else ["..."])]))
            is_single = space is not None and actions.shape == (count, *space.shape)
            hint = "; for one action a call, return actions[:, None]" * is_single
            raise Refusal(f"{name} returned shape {list(actions.shape)}, not [{wanted}]{hint}")
        are_numbers = np.can_cast(actions.dtype, np.float64, "same_kind")
        if not (are_numbers and np.isfinite(actions).all()):
            raise Refusal(f"{name} returned {actions.dtype} actions that are not finite numbers")
        if space and space.discrete:
            low, high = space.bounds()
            if ((actions < low) | (actions > high) | (actions % 1 != 0)).any():
                raise Refusal(f"{name} returned an action that is not {space}")
            return actions.astype(np.int64, copy=False)
        # With no space to go by, whole numbers may be choices.
        is_kept = actions.dtype == np.float64 or (not space and actions.dtype.kind in "iu")
        return actions if is_kept else actions.astype(np.float32, copy=False)


class CallablePolicy(Policy):
    """Clients whose observations and actions have the same form share a batch."""

    def __init__(self, config: CallableConfig) -> None:
        self.config, self.call = config, config.make()
        self.asks_for = asked_for(self.call, config.name, _OPTIONAL)
        self._actors: dict[object, CallableActor] = {}

    def actor_for(self, env: EnvDescription) -> Actor:
        config, space = self.config, env.action_space
        if space or config.action_dim:
            space = env.actions_for(config.name, config.action_dim, 0, False)
        arrays = _by_name(env.sample)
        layout = tuple((k, x.shape[1:], x.dtype.name) for k, x in sorted(arrays.items()))
        if len(self._actors) > 1024:
            self._actors.clear()
        if (layout, space) not in self._actors:
            inputs = WholeInputs(env.inputs.states, env.inputs.images, layout)
            self._actors[layout, space] = CallableActor(self, inputs, space)
        return self._actors[layout, space]

    def metadata(self) -> dict[str, object]:
        return metadata_of(self.config)

    def fingerprint(self) -> bytes:
        """Its weights are hidden from us, so only the callable can vouch for being the same."""
        return f"{self.config} {getattr(self.call, 'policy_id', secrets.token_hex())}".encode()

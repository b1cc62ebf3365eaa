"""Serves any callable from an observation map to chunks of actions."""

import functools
import inspect
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_protocol.common.plugins import as_file, import_file, import_module
from plugrl_protocol.errors import PlugRLError, Refusal
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import ENV, START, Actor, Arrays, EnvDescription, Inputs, Policy
from plugrl_server.policy.configs import CallableConfig

_ABOUT_ROWS = {"env_ids": ENV, "episode_starts": START}
_OPTIONAL = (*_ABOUT_ROWS, "seeds", "action_space")


def load_target(target: str) -> Callable[..., Any]:
    """What `MODULE:NAME` or `FILE.py:NAME` names, or an instance of it if that is a class."""
    where, _, name = target.rpartition(":")
    if not (where and name):
        raise PlugRLError(f"--policy.target must be MODULE:NAME or FILE.py:NAME, not {target!r}")
    sys.path.append(str(Path.cwd()))  # Last, so that a stray file cannot hide an installed package.
    named = as_file(where)
    module = import_file(named[0], "policy") if named else import_module(where, where)
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise PlugRLError(f"{where} has no {name}") from None
    found = found() if isinstance(found, type) else found
    if not callable(found):
        raise PlugRLError(f"{target} is a {type(found).__name__}, which cannot be called")
    return found


@dataclass(frozen=True)
class WholeInputs(Inputs):
    """All that an env first showed, with its own shapes and types, and the text."""

    layout: tuple[tuple[str, tuple[int, ...], str], ...] = ()

    def select(self, observation: Observation) -> Arrays:
        selected = {
            f"image/{key}": x for key, x in observation.images.items() if key in self.images
        }
        selected |= {
            f"state/{key}": x for key, x in observation.states.items() if key in self.states
        }
        if {name: x.shape[1:] for name, x in selected.items()} != {k: s for k, s, _ in self.layout}:
            raise self._misfit(observation)
        for name, _, dtype in self.layout:
            selected[name] = x = selected[name].astype(dtype, copy=False)
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                raise Refusal(f"The {name.replace('/', ' ', 1)} is not finite")
        text = observation.text
        return selected | {"text": np.array("" if text is None else text, object)}


class CallableActor(Actor):
    def __init__(self, policy: "CallablePolicy", inputs: Inputs, space: ActionSpace | None) -> None:
        self.inputs, self._space, self._policy = inputs, space, policy
        self.horizon = policy.config.action_horizon or 1
        self.row_bytes = inputs.row_bytes(self.horizon, space or ActionSpace.assumed(1, False))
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
        given = policy.call(observation, **{name: more[name] for name in policy.asks_for})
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
            raise Refusal(f"{name} returned shape {list(actions.shape)}, not [{wanted}]")
        if (
            not np.can_cast(actions.dtype, np.float64, "same_kind")
            or not np.isfinite(actions).all()
        ):
            raise Refusal(f"{name} returned {actions.dtype} actions that are not finite numbers")
        if space and space.discrete:
            low, high = space.bounds()
            if ((actions < low) | (actions > high)).any():
                raise Refusal(f"{name} returned an action that is not {space}")
        return actions if actions.dtype.kind in "biuf" else actions.astype(np.float32)


class CallablePolicy(Policy):
    """Clients whose observations and actions have the same form share a batch."""

    def __init__(self, config: CallableConfig) -> None:
        self.config, self.call = config, config.make()
        # A PyTorch module's own `__call__` takes anything.
        signature = inspect.signature(getattr(self.call, "forward", self.call))
        self.asks_for = signature.parameters.keys() & _OPTIONAL
        self._actors: dict[object, CallableActor] = {}

    def actor_for(self, env: EnvDescription) -> Actor:
        config, space, sample = self.config, env.action_space, env.sample
        if space or config.action_dim:
            space = env.actions_for(config.name, config.action_dim, 0, False)
        arrays = {f"image/{key}": x for key, x in sample.images.items()}
        arrays |= {f"state/{key}": x for key, x in sample.states.items()}
        layout = tuple((k, x.shape[1:], x.dtype.name) for k, x in sorted(arrays.items()))
        if len(self._actors) > 1024:
            self._actors.clear()
        if (layout, space) not in self._actors:
            inputs = WholeInputs(env.inputs.states, env.inputs.images, layout)
            self._actors[layout, space] = CallableActor(self, inputs, space)
        return self._actors[layout, space]

    def metadata(self) -> dict[str, object]:
        config = self.config
        return {
            "policy": config.name,
            "action_horizon": config.action_horizon,
            "action_dim": config.action_dim,
        }

    def fingerprint(self) -> bytes:
        """Its weights are hidden from us, so only the callable can vouch for being the same."""
        return f"{self.config} {getattr(self.call, 'policy_id', secrets.token_hex())}".encode()

"""Holds what an env returns to the contract, and names what it breaks."""

from typing import Any

import numpy as np

from plugrl_env_client.envs.base_env import Observation
from plugrl_protocol import checks
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.rows import all_of

_LARGEST = float(np.finfo(np.float32).max)


class Contract:
    def __init__(self, name: str) -> None:
        self._name = name

    def reset(self, result: Any, count: int) -> None:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise self._breach("reset", f"it must be (Observation, info), not {_kind(result)}")
        self._observation(result[0], count, "reset")

    def step(self, result: Any, count: int) -> None:
        if not (isinstance(result, tuple) and len(result) == 5):
            form = "(Observation, rewards, terminated, truncated, info)"
            raise self._breach("step", f"it must be {form}, not {_kind(result)}")
        self._observation(result[0], count, "step")
        for name, value in zip(("rewards", "terminated", "truncated"), result[1:4], strict=True):
            is_list = isinstance(value, list | tuple) and all(map(np.isscalar, value))
            column = np.asarray(value) if is_list or hasattr(value, "shape") else np.array(None)
            kinds, wanted = ("biuf", "numbers") if name == "rewards" else ("biu", "booleans")
            if column.shape != (count,) or column.dtype.kind not in kinds:
                problem = f"{name} must be {wanted} of shape ({count},), not {_kind(value)}"
                raise self._breach("step", problem)
            self._finite(column, name, "step")

    def frames(self, frames: Any, count: int) -> None:
        self._observation(Observation(frames, {}), count, "render_rows")

    def _observation(self, observation: Any, count: int, method: str) -> None:
        if not isinstance(observation, Observation):
            raise self._breach(method, f"an Observation must come first, not {_kind(observation)}")
        for name, part in (("images", observation.images), ("states", observation.states)):
            if not (isinstance(part, dict) and all(isinstance(key, str) for key in part)):
                raise self._breach(method, f"{name} must be a dict by name, not {_kind(part)}")
        text = observation.text
        if isinstance(text, tuple | np.ndarray):
            text = np.asarray(text, object).tolist()
        try:
            checks.observation(observation.images, observation.states, text, count)
        except ProtocolError as error:
            raise self._breach(method, str(error)) from None
        for key, state in observation.states.items():
            self._finite(state, f"state {key!r}", method)

    def _finite(self, array: np.ndarray, name: str, method: str) -> None:
        if array.dtype.kind == "f" and not all_of(sound := np.abs(array, dtype=float) <= _LARGEST):
            place = np.argwhere(~sound)[0]
            problem = (
                f"{name} must be finite as float32, but row {place[0]} has {array[tuple(place)]}"
            )
            raise self._breach(method, problem)

    def _breach(self, method: str, problem: str) -> PlugRLError:
        return PlugRLError(
            f"{self._name} broke the env contract in what {method} returned: {problem}"
        )


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(value).__name__}{size}"

"""Maps arrays of actions to the values that a Gymnasium env expects."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from plugrl_env_client.envs.gym.layout import leaves, nest
from plugrl_env_client.envs.inputs import checked_floats
from plugrl_env_client.utils.spaces import ARRAY_SPACES, bounds_of
from plugrl_protocol.errors import PlugRLError


class ActionMap:
    def __init__(self, space: Space[Any], name: str) -> None:
        self._given = space
        self._parts: list[Any] = [leaf for _, leaf in leaves(space)]
        if not (self._parts and all(isinstance(part, ARRAY_SPACES) for part in self._parts)):
            raise PlugRLError(
                f"{name}: an action must be made of Box, Discrete, MultiDiscrete or MultiBinary "
                f"spaces, which {space} is not"
            )
        ends = np.cumsum([np.prod(part.shape, dtype=int) for part in self._parts]).tolist()
        self._spans = [slice(*span) for span in zip([0, *ends], ends, strict=False)]
        self.space: Any = space if isinstance(space, ARRAY_SPACES) else self._joined(name)
        """What the policy acts in: one array."""

    def __call__(self, actions: Any, count: int) -> list[Any]:
        """An action for each of `count` envs, which is that env's to keep or change."""
        flat = checked_floats("actions", actions, (count, *self.space.shape))
        flat = flat.reshape(count, self._spans[-1].stop)
        columns = []
        for part, span in zip(self._parts, self._spans, strict=True):
            values = flat[:, span].astype(part.dtype).reshape(count, *part.shape)
            # Python's own integers serve as keys and indices everywhere.
            columns.append(values.tolist() if isinstance(part, spaces.Discrete) else values)
        return [nest(self._given, iter(parts)) for parts in zip(*columns, strict=True)]

    def _joined(self, name: str) -> Space[Any]:
        low, high = np.concatenate([bounds_of(part) for part in self._parts], axis=1)
        is_continuous = [part.dtype.kind == "f" for part in self._parts]
        if all(is_continuous):
            dtype = np.result_type(*(part.dtype for part in self._parts))
            return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
        if any(is_continuous):
            raise PlugRLError(
                f"{name}: its actions mix continuous and discrete parts, which one array cannot "
                "hold; wrap the env to take one kind"
            )
        if len(low) == 1:
            return spaces.Discrete(int(high[0] - low[0]) + 1, start=int(low[0]))
        return spaces.MultiDiscrete(high - low + 1, start=low)

"""What a client says about its envs."""

import math
from dataclasses import dataclass

import numpy as np

from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.rows import MAX_ENVS

_MAX_AXES = 8


@dataclass(frozen=True)
class ActionSpace:
    """One env's action. Bounds are inclusive, flat and None where there is none.

    `Discrete(n)` has shape `()`, `discrete` set, and bounds 0 and n - 1.
    """

    shape: tuple[int, ...]
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    discrete: bool = False

    def __post_init__(self) -> None:
        if len(self.shape) > _MAX_AXES:
            raise ProtocolError(f"an action may have {_MAX_AXES} axes")
        if not (len(self.low) == len(self.high) == self.size and min(self.shape, default=1) > 0):
            raise ProtocolError(f"an action of shape {self.shape} needs bounds for each number")
        low, high = self.bounds()
        if not (low <= high).all() or (self.discrete and not np.isfinite(high - low).all()):
            raise ProtocolError("the action bounds are in the wrong order, or missing")

    @staticmethod
    def assumed(action_dim: int, discrete: bool) -> "ActionSpace":
        """The space of a client that announces none."""
        if discrete:
            return ActionSpace((), (0,), (action_dim - 1,), True)
        return ActionSpace((action_dim,), (-1.0,) * action_dim, (1.0,) * action_dim)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dim(self) -> int:
        """The `action_dim` of flags and metadata: choices for `Discrete`, otherwise numbers."""
        if self.discrete and not self.shape:
            low, high = self.bounds()
            return int(high - low) + 1
        return self.size

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.array([-np.inf if value is None else value for value in self.low], np.float64)
        high = np.array([np.inf if value is None else value for value in self.high], np.float64)
        return low.reshape(self.shape), high.reshape(self.shape)

    def bounded(self) -> np.ndarray:
        """Bounds further apart than a million stand for no bound, not for an action's scale."""
        low, high = self.bounds()
        return high - low < 1e6

    def __str__(self) -> str:
        if self.discrete and not self.shape:
            return f"one of {self.dim} discrete actions"
        low, high = self.bounds()
        kind = "integer" if self.discrete else "continuous"
        return f"{kind} actions of shape {self.shape} in [{low.min():g}, {high.max():g}]"


@dataclass(frozen=True)
class Announcement:
    """Sent with a connection's first `infer`, whose observation shows the other space."""

    env: str
    action_space: ActionSpace
    group_sizes: tuple[int, ...]
    """Envs in each group."""
    process_id: int = 0

    def __post_init__(self) -> None:
        sizes = self.group_sizes
        if not (sizes and min(sizes) > 0 and sum(sizes) <= MAX_ENVS):
            raise ProtocolError(f"the groups must have from 1 to {MAX_ENVS:,} envs")

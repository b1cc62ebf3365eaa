"""The Gymnasium spaces whose values are one array."""

from typing import Any

import numpy as np
from gymnasium import spaces

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def bounds_of(space: Any) -> np.ndarray:
    """The least and the greatest value of each number, as two rows."""
    if isinstance(space, spaces.Box):
        bounds = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        bounds = np.zeros(space.shape), np.ones(space.shape)
    else:
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        bounds = space.start, space.start + sizes - 1
    return np.array(bounds, np.float64).reshape(2, -1)

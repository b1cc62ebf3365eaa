"""Checks on what callers pass to a built-in simulator, which trusts its arrays from there on."""

from typing import Any

import numpy as np

from plugrl_env_client.envs.base_env import IndexArray
from plugrl_protocol.rows import any_of

_INDEX = np.dtype(np.int64)


def as_rows(rows: Any) -> IndexArray:
    """`rows` as an int64 vector, whose range is still to be checked."""
    rows = np.asarray(rows)
    if rows.dtype is _INDEX and rows.ndim == 1:
        return rows
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(f"rows must be a vector of integers, not {rows.dtype} {rows.shape}")
    return rows.astype(_INDEX)


def checked_rows(rows: Any, num_envs: int) -> IndexArray:
    rows = as_rows(rows)
    if any_of(outside := rows.view(np.uint64) >= num_envs):  # A negative row wraps round.
        raise IndexError(f"Row {rows[outside][0]} is out of range for {num_envs} envs")
    return rows


def checked_floats(what: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A float64 copy of `values`, which must have `shape`."""
    array = np.array(values, np.float64, order="C")
    if array.shape == shape:
        return array
    if array.size == shape[0] == 0:
        return array.reshape(shape)
    raise ValueError(f"Expected {what} of shape {shape}, not {array.shape}")


def initial_states(options: dict[str, Any] | None, count: int, size: int) -> np.ndarray | None:
    """`options["initial_state"]`, if given, for `count` restarted rows."""
    states = options.get("initial_state") if options else None
    return None if states is None else checked_floats("initial_state", states, (count, size))

"""Reads the scalars in an env's `info`, which may be batched or not."""

import contextlib
import re
from numbers import Real
from typing import Any

import numpy as np

from plugrl_env_client.runner.rows import KEYS, RECORDING

_ODD_IN_A_KEY = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_TAKEN = frozenset((*KEYS, RECORDING))
_DEEPEST = 8
_Scalar = bool | int | float | str | np.generic


def scalars(info: dict[Any, Any], count: int, picked: np.ndarray) -> dict[str, np.ndarray]:
    """The `picked` rows of each scalar that can stand beside an episode's own fields."""
    columns = {}
    for key in info:
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        name = _ODD_IN_A_KEY.sub("_", str(key))
        if not (is_mask or name in _TAKEN) and (values := column(info, key, count)) is not None:
            columns[name] = (
                np.array([plain(x) for x in values[picked].tolist()], object)
                if values.dtype.kind in "OU"
                else values[picked].astype(object)
            )
    return columns


def column(info: dict[Any, Any], key: Any, count: int) -> np.ndarray | None:
    """A value for each of `count` rows, None in those that Gymnasium's `_key` mask leaves out."""
    value = _unwrapped(info[key])
    if isinstance(value, _Scalar):
        value = np.full(count, value)
    elif isinstance(value, list | tuple) and all(isinstance(x, _Scalar | None) for x in value):
        value = np.array(value, object)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufUO":
        return None
    if value.dtype.kind == "O" and not all(isinstance(x, _Scalar | None) for x in value.flat):
        return None
    if value.dtype.kind == "f":
        value = value.astype(np.float64, copy=False)
    if value.shape not in ((count,), (count, 1), ()):
        return None
    values = value if value.shape == (count,) else np.resize(value, count)
    mask: Any = info.get(f"_{key}")
    is_mask = isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (count,)
    if is_mask and not np.all(mask):
        return np.where(mask, values, np.array(None))
    return values


def as_success(success: np.ndarray) -> np.ndarray:
    """1, 0, or NaN where a value is no number."""
    if success.dtype.kind in "OU":
        success = np.array(
            [x if isinstance(x, Real | np.bool_) else np.nan for x in success.tolist()]
        )
    return np.sign(np.abs(success.astype(np.float64)))


def _unwrapped(value: Any) -> Any:
    """Another library's array as NumPy's."""
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        with contextlib.suppress(Exception):  # No `info` may break a run.
            # Unlike `np.asarray`, `tolist` also reads a tensor on a GPU.
            return np.array(value.tolist() if hasattr(value, "tolist") else value.__array__())
    return value


def of_row(value: Any, count: int, row: int, depth: int = 0) -> Any:
    """One row's part of a whole `info`, as JSON can hold it. What is not batched is shared."""
    if isinstance(value, dict) and depth < _DEEPEST:
        return {plain(str(key)): of_row(x, count, row, depth + 1) for key, x in value.items()}
    value = _unwrapped(value)
    has_length = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return plain(value[row] if has_length and len(value) == count else value, depth)


def plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple | dict):
        if depth >= _DEEPEST:
            return "..."
        if isinstance(value, dict):
            return {plain(str(key)): plain(x, depth + 1) for key, x in value.items()}
        return [plain(x, depth + 1) for x in value]
    return str(value).encode(errors="replace").decode()

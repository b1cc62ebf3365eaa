"""Reads the scalars in an env's `info`, which may be batched or not."""

import re
from typing import Any

import numpy as np

from plugrl_env_client.runner.reports import ROW_KEYS

_ODD_IN_A_KEY = re.compile(r'["\\\x00-\x1f]')


def scalars(info: dict[Any, Any], count: int, picked: np.ndarray) -> dict[str, np.ndarray]:
    """The `picked` rows of each scalar that can stand beside an episode's own fields."""
    columns = {}
    for key in info:
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not (is_mask or key in ROW_KEYS) and (values := column(info, key, count)) is not None:
            columns[_ODD_IN_A_KEY.sub("_", str(key))] = values[picked].astype(object)
    return columns


def column(info: dict[Any, Any], key: Any, count: int) -> np.ndarray | None:
    """A value for each of `count` rows, None in those that Gymnasium's `_key` mask leaves out."""
    value = info[key]
    if isinstance(value, bool | int | float | str | np.generic):
        value = np.full(count, value)
    elif isinstance(value, list | tuple) and all(map(np.isscalar, value)):
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufU":
        return None
    if value.shape not in ((count,), (count, 1), ()):
        return None
    values = value if value.shape == (count,) else np.resize(value, count)
    mask = info.get(f"_{key}")
    if isinstance(mask, np.ndarray) and mask.shape == (count,) and not mask.all():
        return np.where(mask, values, np.array(None))
    return values

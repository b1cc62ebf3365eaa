"""Checks on the arrays that a peer sends, shared by both encodings."""

from typing import Any

import numpy as np

from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import MAX_GROUPS
from plugrl_protocol.observation import Observation

_KINDS: dict[Any, str] = {bool: "biu", np.int64: "iu", np.float64: "biuf"}


def column(value: Any, name: str, dtype: type, count: int | None = None) -> np.ndarray:
    """A one-dimensional array as `dtype`."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind in _KINDS[dtype]):
        raise ProtocolError(f"{name} must be an array of {dtype.__name__}, not {_describe(value)}")
    if value.ndim != 1 or (count is not None and len(value) != count):
        raise ProtocolError(f"{name} must have shape [{count or 'n'}], not {_describe(value)}")
    return value.astype(dtype)


def observation(images: dict[Any, Any], states: dict[Any, Any], text: Any, n: int) -> Observation:
    for key, image in images.items():
        if not (_has_rows(image, n) and image.ndim == 4 and image.dtype == np.uint8):
            raise ProtocolError(f"image {key!r} must be uint8 [{n}, h, w, c]: {_describe(image)}")
    for key, state in states.items():
        if (
            not isinstance(state, np.ndarray)
            or state.shape[:1] != (n,)
            or state.dtype.kind not in "biuf"
        ):
            raise ProtocolError(f"state {key!r} must be {n} rows of numbers: {_describe(state)}")
    if text is not None and type(text) is not str:
        is_list = isinstance(text, list) and all(isinstance(line, str) for line in text)
        is_array = _has_rows(text, n) and text.ndim == 1 and (text.dtype.kind == "U" or not n)
        if not (is_array or (is_list and len(text) == n)):
            raise ProtocolError(f"text must be {n} strings, not {_describe(text)}")
    return Observation(images, states, text)


def group(value: Any) -> int:
    if type(value) is not int or not 0 <= value < MAX_GROUPS:
        raise ProtocolError(f"group must be an integer from 0 to {MAX_GROUPS - 1}")
    return value


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and len(value) == count


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    return f"a {type(value).__name__}"

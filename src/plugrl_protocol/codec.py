"""Version 1's encoding of NumPy values in msgpack."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.rows import MAX_ENVS

MAX_AXES, MAX_KEYS, MAX_VALUES = 32, 1024, 2**21
"""Of an array; of a map; and in all of a message's lists and maps."""
_TYPESTR = re.compile(r"[<>|=]?[biufU][0-9]{1,7}")


@functools.lru_cache(maxsize=256)
def wire_dtype(typestr: str) -> np.dtype:
    if not _TYPESTR.fullmatch(typestr):
        raise ProtocolError(f"arrays of dtype {typestr[:20]!r} cannot travel")
    return np.dtype(typestr)


def array_from(typestr: str, shape: Sequence[int], data: bytes | memoryview) -> np.ndarray:
    """A read-only view of `data`, so a header can never make us allocate."""
    array = np.ndarray(shape, wire_dtype(typestr), data)
    if array.nbytes != len(data):
        raise ProtocolError(f"{len(data)} bytes are not a {typestr} array of shape {list(shape)}")
    return array


def array_bytes(array: np.ndarray) -> bytes | memoryview:
    # A view saves a copy of a large array, but costs more than copying a small one.
    return array.tobytes() if array.nbytes < 16384 else np.ascontiguousarray(array).data


def _encode(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} cannot travel")
    typestr = value.dtype.str
    wire_dtype(typestr)
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": typestr}
    data = array_bytes(value)
    return {b"__ndarray__": True, b"data": data, b"dtype": typestr, b"shape": value.shape}


def _decode(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        if type(shape := fields[b"shape"]) is not list or len(shape) > MAX_AXES:
            raise ProtocolError(f"an array's shape must be a list of up to {MAX_AXES} sizes")
        return array_from(fields[b"dtype"], shape, memoryview(fields[b"data"]))
    if b"__npgeneric__" in fields:
        if not isinstance(value := fields[b"data"], int | float | str):
            raise ProtocolError(f"a NumPy scalar cannot be a {type(value).__name__}")
        return wire_dtype(fields[b"dtype"]).type(value)
    return fields


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(frame: bytes) -> Any:
    left = MAX_VALUES

    # One byte can stand for a whole Python object, so a large message could cost far more.
    def counted(values: Any) -> Any:
        nonlocal left
        if (left := left - len(values) - 1) < 0:
            raise ProtocolError(f"a message has over {MAX_VALUES:,} values outside its arrays")
        return _decode(values) if type(values) is dict else values

    hooks: dict[str, Any] = {"object_hook": _decode}
    if len(frame) > MAX_VALUES:
        hooks = {"object_hook": counted, "list_hook": counted}
    longest = min(len(frame), MAX_ENVS)
    try:
        return msgpack.unpackb(frame, max_array_len=longest, max_map_len=MAX_KEYS, **hooks)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ProtocolError(f"a message does not decode: {error!r:.200}") from error

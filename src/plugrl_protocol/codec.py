"""Version 1's encoding of NumPy values in msgpack."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from plugrl_protocol.errors import ProtocolError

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
        return array_from(fields[b"dtype"], fields[b"shape"], memoryview(fields[b"data"]))
    if b"__npgeneric__" in fields:
        return wire_dtype(fields[b"dtype"]).type(fields[b"data"])
    return fields


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(frame: bytes) -> Any:
    try:
        return msgpack.unpackb(frame, object_hook=_decode)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ProtocolError(f"a message does not decode: {error!r:.200}") from error

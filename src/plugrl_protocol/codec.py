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
_HARMLESS_BYTES = 2**14
_HEADER_BYTES = (*(1, 2, 4) * 2, 4, 8, *(1, 2, 4, 8) * 2, 2, 3, 5, 9, 17, 1, 2, 4, 2, 4, 2, 4)
"""What follows each first byte from 0xC4 on: bin, ext, float, int, fixext, str, array and map."""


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


def _require_few_values(frame: bytes) -> None:
    """Walk the headers. msgpack builds a list before any hook sees it, at many times its size."""
    at, left, total = 0, 1, 1
    while left and at < len(frame):
        first, at, left, inner = frame[at], at + 1, left - 1, 0
        if 0x80 <= first < 0xA0:
            inner = (first & 15) * (2 if first < 0x90 else 1)
        elif 0xA0 <= first < 0xC0:
            at += first & 31
        elif 0xC4 <= first < 0xE0:
            width = _HEADER_BYTES[first - 0xC4]
            size, at = int.from_bytes(frame[at : at + width], "big"), at + width
            if first >= 0xDC:
                inner = size * (2 if first >= 0xDE else 1)
            elif first < 0xCA or first >= 0xD9:
                at += size + (0xC7 <= first < 0xCA)  # An ext has a type too.
        left, total = left + inner, total + inner
        if total > MAX_VALUES:
            raise ProtocolError(f"a message has over {MAX_VALUES:,} values outside its arrays")


def unpack(frame: bytes) -> Any:
    if len(frame) > _HARMLESS_BYTES:
        _require_few_values(frame)
    longest = min(len(frame), MAX_ENVS)
    try:
        return msgpack.unpackb(
            frame, max_array_len=longest, max_map_len=MAX_KEYS, object_hook=_decode
        )
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        # Not its repr, which can hold the whole message.
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise ProtocolError(f"a message does not decode: {cause}") from error

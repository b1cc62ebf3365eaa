"""The `packed-steps` encoding: a feedback and the next infer in one compact message.

It carries the same messages as `plain`, at a fraction of the cost for small batches. Columns of a
fixed type travel as bare little-endian bytes, and what is empty or implied is left out.
"""

from typing import Any

import msgspec
import numpy as np

from plugrl_protocol import checks
from plugrl_protocol.codec import array_bytes, array_from
from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import Action, Endings, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows

_Array = tuple[str, tuple[int, ...], memoryview]
_Rows = tuple[int, int] | bytes
_Observation = tuple[dict[str, _Array], dict[str, _Array], str | list[str] | None]
_Feedback = tuple[_Rows, _Observation, bytes, int | bytes, bytes | None]
_Fresh = tuple[_Observation, bytes | None, bytes, bytes]

_INT, _FLOAT, _BOOL = np.dtype("<i8"), np.dtype("<f8"), np.dtype(bool)


class _Step(msgspec.Struct, tag_field="message_type", tag="step", gc=False):
    step: tuple[int, _Feedback, _Rows, _Fresh | None]


class _Chunk(msgspec.Struct, tag_field="message_type", tag="chunk", gc=False):
    chunk: tuple[int, _Array]


_encode = msgspec.msgpack.Encoder().encode
_decode_step = msgspec.msgpack.Decoder(_Step).decode
_decode_chunk = msgspec.msgpack.Decoder(_Chunk).decode

# Packed messages start with their type, so they are told from plain ones without decoding.
STEP_PREFIX = b"\x82\xacmessage_type\xa4step"
CHUNK_PREFIX = b"\x82\xacmessage_type\xa5chunk"


def encode_step(feedback: Feedback, infer: Infer) -> bytes:
    steps, ends, fresh = feedback.steps, feedback.endings, None
    sent: Any = (
        _pack_rows(feedback.rows),
        _pack_observation(feedback.observation),
        feedback.rewards.tobytes(),
        steps.tobytes() if isinstance(steps, np.ndarray) else steps,
        ends and np.array(ends.columns(), _FLOAT).tobytes(),
    )
    if infer.observation is not None:
        assert infer.step_ids is not None and infer.seeds is not None
        reuse = None if infer.reuse is None else infer.reuse.tobytes()
        observation = _pack_observation(infer.observation)
        fresh = observation, reuse, infer.step_ids.tobytes(), infer.seeds.tobytes()
    return _encode(_Step((infer.group, sent, _pack_rows(infer.rows), fresh)))


def decode_step(frame: bytes) -> tuple[Feedback, Infer]:
    try:
        group, (slots, seen, rewards, steps, ends), asked, fresh = _decode_step(frame).step
        checks.group(group)
        rows = _unpack_rows(slots)
        count = rows.count
        feedback = Feedback(
            rows,
            _unpack_observation(seen, count),
            _column(rewards, _FLOAT, count),
            steps if isinstance(steps, int) else _column(steps, _INT, count),
            _unpack_endings(ends, count) if ends else None,
            None,
            group,
        )
        if asked != slots:
            rows = _unpack_rows(asked)
        if fresh is None:
            return feedback, Infer(rows, None, None, None, None, group)
        seen, mask, step_ids, seeds = fresh
        count = rows.count
        reuse = None if mask is None else _column(mask, _BOOL, count).view(np.uint8) > 0
        sent = count if reuse is None else count - int(np.count_nonzero(reuse))
        columns = _column(step_ids, _INT, count), _column(seeds, _INT, count)
        return feedback, Infer(rows, _unpack_observation(seen, sent), reuse, *columns, group)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a packed step does not decode: {error}") from error


def encode_action(chunk: np.ndarray, group: int) -> bytes:
    return _encode(_Chunk((group, _pack_array(chunk))))


def decode_action(frame: bytes) -> Action:
    try:
        group, chunk = _decode_chunk(frame).chunk
        return Action(array_from(*chunk), group)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a packed chunk does not decode: {error}") from error


_TYPESTRS: dict[np.dtype, str] = {}


def _pack_array(array: np.ndarray) -> Any:
    dtype = array.dtype
    typestr = _TYPESTRS.get(dtype) or _TYPESTRS.setdefault(dtype, dtype.str)
    return typestr, array.shape, array_bytes(array)


def _pack_rows(rows: Rows) -> _Rows:
    at = rows.at
    return (at.start, at.stop) if isinstance(at, slice) else at.tobytes()


def _unpack_rows(rows: _Rows) -> Rows:
    return Rows.span(*rows) if isinstance(rows, tuple) else Rows.checked(np.frombuffer(rows, _INT))


def _pack_observation(observation: Observation) -> Any:
    images, states, text = observation.images, observation.states, observation.text
    return (
        {key: _pack_array(array) for key, array in images.items()} if images else images,
        {key: _pack_array(array) for key, array in states.items()},
        text if text is None or type(text) is str else np.asarray(text, str).tolist(),
    )


def _unpack_observation(packed: _Observation, count: int) -> Observation:
    images, states, text = packed
    return checks.observation(
        {key: array_from(*array) for key, array in images.items()} if images else images,
        {key: array_from(*array) for key, array in states.items()},
        text,
        count,
    )


def _unpack_endings(data: bytes, count: int) -> Endings:
    places, terminated, truncated, *results = np.frombuffer(data, _FLOAT).reshape(6, -1)
    in_order = np.count_nonzero(places[1:] - places[:-1] >= 1) == len(places) - 1
    if not (in_order and places[0] >= 0 and places[-1] < count):
        raise ProtocolError("ended rows must be positions in the feedback, in rising order")
    return Endings(places.astype(np.int64), terminated != 0, truncated != 0, *results)


def _column(data: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    if len(data) != count * dtype.itemsize:
        raise ProtocolError(f"a column of {len(data)} bytes does not have {count} rows")
    return np.frombuffer(data, dtype)

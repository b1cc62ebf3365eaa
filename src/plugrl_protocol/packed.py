"""The `packed-steps` encoding: a feedback and the next infer in one compact message.

It carries the same messages as `plain`, at a fraction of the cost for small batches. Columns of a
fixed type travel as bare little-endian bytes, and what is empty or implied is left out.
"""

from typing import Annotated, Any

import msgspec
import numpy as np

from plugrl_protocol import checks
from plugrl_protocol.codec import MAX_AXES, MAX_KEYS, array_bytes, array_from
from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import Action, Endings, Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, Rows, all_of

_Array = tuple[str, Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_AXES)], memoryview]
_Arrays = Annotated[dict[str, _Array], msgspec.Meta(max_length=MAX_KEYS)]
_Rows = tuple[int, int] | bytes
_Texts = Annotated[list[str], msgspec.Meta(max_length=MAX_ENVS)]
_Observation = tuple[_Arrays, _Arrays, str | _Texts | None]
_Feedback = tuple[_Rows, _Observation, bytes, int | bytes, bytes | None]
_Fresh = tuple[_Observation, bytes]

_INT, _FLOAT = np.dtype("<i8"), np.dtype("<f8")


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
    if new := infer.fresh:
        columns = np.array((new.positions, new.step_ids, new.seeds), _INT)
        fresh = _pack_observation(new.observation), columns.tobytes()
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
        return feedback, Infer(
            rows, _unpack_fresh(fresh, rows.count) if fresh else None, None, group
        )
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


# Plain loops: before Python 3.12, a comprehension costs as much as one array does.
def _pack_observation(observation: Observation) -> Any:
    images, states, text = {}, {}, observation.text
    for key, array in observation.images.items():
        images[key] = _pack_array(array)
    for key, array in observation.states.items():
        states[key] = _pack_array(array)
    if text is not None and type(text) is not str:
        text = np.asarray(text, str).tolist()
    return images, states, text


def _unpack_observation(packed: Any, count: int) -> Observation:
    images, states, text = packed
    for key, array in images.items():
        images[key] = array_from(*array)
    for key, array in states.items():
        states[key] = array_from(*array)
    return checks.observation(images, states, text, count)


def _unpack_fresh(packed: _Fresh, count: int) -> Fresh:
    places, step_ids, seeds = np.frombuffer(packed[1], _INT).reshape(3, -1)
    observation = _unpack_observation(packed[0], len(places))
    return Fresh(_positions(places, count), observation, step_ids, seeds)


def _unpack_endings(data: bytes, count: int) -> Endings:
    table = np.frombuffer(data, _FLOAT).reshape(6, -1)
    terminated, truncated = table[1:3] != 0
    if not all_of(terminated | truncated):  # Or two episodes would be learnt from as one.
        raise ProtocolError("an ending must be terminated or truncated")
    return Endings(_positions(table[0], count), terminated, truncated, table[3], table[4], table[5])


def _positions(places: np.ndarray, count: int) -> np.ndarray:
    positions = places.astype(np.int64)
    in_order = len(places) and all_of(positions[1:] > positions[:-1])
    if not (in_order and positions[0] >= 0 and positions[-1] < count):
        raise ProtocolError("positions must lie among the message's rows, in rising order")
    return positions


def _column(data: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    if len(data) != count * dtype.itemsize:
        raise ProtocolError(f"a column of {len(data)} bytes does not have {count} rows")
    return np.frombuffer(data, dtype)

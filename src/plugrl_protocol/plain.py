"""Version 1's messages: one msgpack map each, where extensions add top-level keys."""

import contextlib
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from plugrl_protocol import checks, openpi
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import (
    EPISODES,
    OPENPI,
    Action,
    Assignment,
    Course,
    Endings,
    Feedback,
    Fresh,
    Infer,
)
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import NO_ROWS, Rows
from plugrl_protocol.spaces import Announcement

Map = dict[Any, Any]


def encode_metadata(data: Map) -> bytes:
    return pack({"message_type": "metadata", "data": data})


def decode_metadata(frame: bytes) -> Map:
    """That of an openpi server is put under `openpi`."""
    if openpi.is_bare(message := unpack(frame)):
        return {"server": OPENPI, OPENPI: message}
    return _map(_of_kind(message, "metadata").get("data") or {}, "metadata")


def encode_step(feedback: Feedback | None, infer: Infer, features: Collection[str]) -> list[bytes]:
    """A feedback, if there is one, and the next infer."""
    frames = [] if feedback is None else [encode_feedback(feedback, features)]
    count, fresh, reuse = infer.rows.count, infer.fresh, None
    if fresh is None:
        none = NO_ROWS.ids
        keys = feedback.observation.take(none) if feedback else Observation({}, {})
        fresh = Fresh(none, keys, none, none)
    if (sent := len(fresh.positions)) < count:
        reuse = np.ones(count, bool)
        reuse[fresh.positions] = False
    message = _envelope("infer", infer) | {"data": _observation_map(fresh.observation, sent)}
    extensions = {
        "reuse": reuse,
        "episode_seeds": fresh.seeds if EPISODES in features else None,
        "idle": infer.idle and infer.idle.ids,
        "announce": infer.announcement and msgspec.to_builtins(infer.announcement),
    }
    return [*frames, pack(message | {k: v for k, v in extensions.items() if v is not None})]


def encode_feedback(feedback: Feedback, features: Collection[str]) -> bytes:
    count, ends = feedback.rows.count, feedback.endings
    terminated, truncated = feedback.flags()
    message = _envelope("feedback", feedback)
    info = {}
    if ends is not None:
        info["episode"] = {
            "r": ends.spread(ends.returns, count),
            "l": ends.spread(ends.lengths.astype(np.int64), count),
            "s": ends.spread(ends.success == 1, count),
            "mask": terminated | truncated,
        }
    if EPISODES in features:
        message["steps"] = np.full(count, feedback.steps, np.int64)
        if ends is not None:
            message["success"] = ends.spread(ends.success, count)
    message["data"] = {
        "obs": _observation_map(feedback.observation, count),
        "rewards": feedback.rewards,
        "terminated": terminated,
        "truncated": truncated,
        "info": info,
    }
    return pack(message)


def decode_request(frame: bytes) -> Infer | Feedback | Observation:
    """Whatever a client may send. An observation alone is an openpi client's request."""
    if openpi.is_bare(message := unpack(frame)):
        return openpi.read_request(message)
    _of_kind(message, "infer", "feedback")
    _map(message, message["message_type"], "data", "env_indices", "step_ids")
    rows = _rows(message["env_indices"], "env_indices")
    step_ids = checks.column(message["step_ids"], "step_ids", np.int64, rows.count)
    decode = _infer if message["message_type"] == "infer" else _feedback
    return decode(message, rows, step_ids, checks.group(message.get("group", 0)))


def _infer(message: Map, rows: Rows, step_ids: np.ndarray, group: int) -> Infer:
    reuse = _optional(message, "reuse", bool, rows.count)
    sent = np.arange(rows.count) if reuse is None else (~reuse).nonzero()[0]
    seeds = _optional(message, "episode_seeds", np.int64, len(sent))
    fresh = Fresh(sent, _observation(message["data"], len(sent)), step_ids[sent], seeds)
    try:
        announcement = msgspec.convert(message.get("announce"), Announcement | None)
    except (msgspec.ValidationError, IndexError) as error:  # It takes an array for a map.
        raise ProtocolError(f"announce is malformed: {error}") from error
    idle = _rows(message["idle"], "idle") if "idle" in message else None
    return Infer(
        rows, fresh if len(sent) or announcement else None, step_ids, group, idle, announcement
    )


def _feedback(message: Map, rows: Rows, step_ids: np.ndarray, group: int) -> Feedback:
    count = rows.count
    data = _map(message["data"], "feedback data", "obs", "rewards", "terminated", "truncated")
    terminated = checks.column(data["terminated"], "terminated", bool, count)
    truncated = checks.column(data["truncated"], "truncated", bool, count)
    ended = (terminated | truncated).nonzero()[0]
    endings = None
    if len(ended):
        results = _episode_results(data.get("info"), count)
        if (success := _optional(message, "success", np.float64, count)) is not None:
            results[2] = success
        endings = Endings(ended, terminated[ended], truncated[ended], *results[:, ended])
    return Feedback(
        rows,
        _observation(data["obs"], count),
        checks.column(data["rewards"], "rewards", np.float64, count),
        _optional(message, "steps", np.int64, count),
        endings,
        step_ids,
        group,
    )


def _episode_results(info: Any, count: int) -> np.ndarray:
    """Return, length and success by row. `info` is free-form, so what does not fit is unknown."""
    results = np.full((3, count), np.nan)
    episode = info.get("episode") if isinstance(info, dict) else None
    if isinstance(episode, dict):
        for result, key in zip(results, "rls", strict=True):
            with contextlib.suppress(ProtocolError):
                result[:] = checks.column(episode.get(key), key, np.float64, count)
        with contextlib.suppress(ProtocolError):
            results[:, ~checks.column(episode.get("mask"), "mask", bool, count)] = np.nan
    return results


def encode_action(action: Action) -> bytes:
    assert action.rows is not None
    chunk = action.chunk.astype(np.int64) if action.chunk.dtype.kind == "i" else action.chunk
    message: Map = {"message_type": "action", "data": {"env_ids": action.rows.ids, "action": chunk}}
    if action.group:
        message["group"] = action.group
    if given := action.assignment:
        columns = given.slots, given.episode_ids, given.seeds
        message["assign"] = dict(zip(_ASSIGN_KEYS, columns, strict=True))
    return pack(message)


_ASSIGN_KEYS = "env_indices", "episode_ids", "episode_seeds"


def encode_course(course: Course) -> bytes:
    rows = {"env_indices": course.slots, "episode_ids": course.episode_ids}
    return pack({"message_type": "course", "stride": course.stride, "seed": course.seed} | rows)


def _course(message: Map) -> Course:
    _map(message, "course", "env_indices", "episode_ids", "stride", "seed")
    slots, stride, seed = (
        _rows(message["env_indices"], "env_indices"),
        message["stride"],
        message["seed"],
    )
    if not (slots.count and type(stride) is type(seed) is int and min(stride, seed) >= 0):
        raise ProtocolError("a course needs envs, and a stride and a seed from 0 up")
    ids = checks.column(message["episode_ids"], "episode_ids", np.int64, slots.count)
    return Course(slots.ids, ids, stride, seed)


def decode_action(frame: bytes) -> Action | Course:
    message = _of_kind(unpack(frame), "action", "course")
    if message["message_type"] == "course":
        return _course(message)
    data = _map(message.get("data"), "action data", "action")
    chunk = data["action"]
    if not isinstance(chunk, np.ndarray) or chunk.dtype.kind == "U":
        raise ProtocolError("action must be an array of numbers")
    rows = None if data.get("env_ids") is None else _rows(np.asarray(data["env_ids"]), "env_ids")
    action = Action(chunk, checks.group(message.get("group", 0)), rows)
    if "assign" in message:
        given = _map(message["assign"], "assign", *_ASSIGN_KEYS)
        slots = _rows(given["env_indices"], "assigned env_indices")
        ids, seeds = (checks.column(given[k], k, np.int64, slots.count) for k in _ASSIGN_KEYS[1:])
        action.assignment = Assignment(slots.ids, ids, seeds)
    return action


def _envelope(kind: str, message: Infer | Feedback) -> Map:
    fields = {"message_type": kind, "env_indices": message.rows.ids, "step_ids": message.step_ids}
    return fields | {"group": message.group} if message.group else fields


def _observation_map(observation: Observation, count: int) -> Map:
    text = observation.texts(count)
    return {"images": observation.images, "states": observation.states, "text": text}


def _observation(value: Any, count: int) -> Observation:
    parts = _map(value, "an observation", "images", "states", "text")
    images, states = _map(parts["images"], "images"), _map(parts["states"], "states")
    if not all(isinstance(key, str) for key in (*images, *states)):
        raise ProtocolError("the names of images and states must be strings")
    return checks.observation(images, states, parts["text"], count)


def _of_kind(message: Any, *kinds: str) -> Map:
    _map(message, "a message", "message_type")
    kind = message["message_type"]
    if not isinstance(kind, str) or kind not in kinds:
        got = repr(kind[:40]) if isinstance(kind, str) else f"a {type(kind).__name__}"
        raise ProtocolError(f"expected {' or '.join(kinds)}, but got {got}")
    return message


def _map(value: Any, name: str, *keys: str) -> Map:
    if not isinstance(value, dict):
        raise ProtocolError(f"{name} must be a map")
    if missing := [key for key in keys if key not in value]:
        raise ProtocolError(f"{name} lacks {', '.join(missing)}")
    return value


def _rows(value: Any, name: str) -> Rows:
    return Rows.checked(checks.column(value, name, np.int64))


def _optional(message: Map, key: str, dtype: type, count: int) -> np.ndarray | None:
    return checks.column(message[key], key, dtype, count) if key in message else None

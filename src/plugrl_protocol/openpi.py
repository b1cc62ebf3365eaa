"""openpi's protocol: one flat observation in, one chunk out, with no envelope and no batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_protocol import checks
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.observation import Observation

PROMPT, TEXT = "prompt", "text"
LIBERO = {
    "observation/image": "images.base",
    "observation/wrist_image": "images.wrist",
    "observation/state": "states.eef",
    PROMPT: TEXT,
}
"""The part of our observation that each key holds."""
_OURS = frozenset(("message_type", "env_indices", "step_ids"))


class BadRequest(ProtocolError):
    """Faulty, but plainly an openpi client's, so that it is told why in that protocol's way."""


def is_bare(message: Any) -> bool:
    """Whether a decoded message is openpi's rather than ours."""
    return isinstance(message, dict) and _OURS.isdisjoint(message)


def flat_keys(observation: Observation) -> dict[str, str]:
    """Each part under its own name. An empty prompt would displace the server's default one."""
    parts = [(key, f"states.{key}") for key in observation.states]
    parts += [(key, f"images.{key}") for key in observation.images]
    parts += [(PROMPT, TEXT)] if (observation.texts(1) != "").any() else []
    keys: dict[str, str] = {}
    for key, source in parts:
        if keys.setdefault(key, source) != source:
            raise PlugRLError(
                f"The env has two parts named {key!r}, {keys[key]} and {source}; "
                "name them apart with --openpi.keys"
            )
    return keys


def encode_requests(observation: Observation, count: int, keys: Mapping[str, str]) -> list[bytes]:
    """A request for each row. A key's source may join several states with `+`."""
    parts: dict[str, Any] = {f"images.{key}": x for key, x in observation.images.items()}
    parts |= {f"states.{key}": x for key, x in observation.states.items()}
    parts[TEXT], columns = observation.texts(count).tolist(), {}
    for key, source in keys.items():
        names = [source] if source in parts else source.split("+")
        if missing := [name for name in names if name not in parts]:
            raise PlugRLError(
                f"The openpi key {key} needs {missing[0]}, but the env has {', '.join(parts)}; "
                "map its keys with --openpi.keys"
            )
        if len(names) > 1 and not all(name.startswith("states.") for name in names):
            raise PlugRLError(f"Only states can be joined, unlike in {key}={source}")
        joined = [parts[name].reshape(count, -1) for name in names] if len(names) > 1 else None
        columns[key] = np.concatenate(joined, axis=1) if joined else parts[source]
    return [pack({key: column[row] for key, column in columns.items()}) for row in range(count)]


def read_request(message: dict[Any, Any]) -> Observation:
    """As a batch of one. Outside `images` and `states`, uint8 with three axes is an image."""
    parts: dict[str, dict[str, np.ndarray]] = {"images": {}, "states": {}}
    nested = [(kind, message[kind]) for kind in parts if isinstance(message.get(kind), dict)]
    text = None
    try:
        for kind, values in [(None, message), *nested]:
            for key, value in values.items():
                if not isinstance(key, str):
                    raise ProtocolError("the keys of an observation must be strings")
                if key in (PROMPT, TEXT) and isinstance(value, str | bytes):
                    text = value.decode(errors="replace") if isinstance(value, bytes) else value
                elif isinstance(value, np.ndarray | np.number | np.bool_ | list | int | float):
                    array = np.atleast_1d(_array(key, value))
                    if array.dtype.kind != "U":
                        is_image = array.dtype == np.uint8 and array.ndim == 3
                        part = parts[kind or ("images" if is_image else "states")]
                        part[_our_name(key)] = array[None]
                    elif key in (PROMPT, TEXT) and array.size:
                        text = array.flat[0]
        if any(parts.values()) or text:
            return checks.observation(parts["images"], parts["states"], text and str(text), 1)
    except ProtocolError as error:
        raise BadRequest(str(error)) from None
    raise ProtocolError("a message lacks message_type, and is no openpi observation either")


def _our_name(key: str) -> str:
    return LIBERO[key].rpartition(".")[2] if key in LIBERO else key.removeprefix("observation/")


def _array(key: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise ProtocolError(f"{key} is not an array") from None


def encode_reply(actions: np.ndarray, seconds: float) -> bytes:
    return pack({"actions": actions, "server_timing": {"infer_ms": 1000 * seconds}})


def decode_reply(frame: bytes) -> np.ndarray:
    reply = unpack(frame)
    actions = _array("actions", reply.get("actions")) if isinstance(reply, dict) else None
    if actions is None or actions.dtype.kind not in "biuf" or not actions.ndim:
        raise PlugRLError("The openpi server's reply has no array of actions")
    return actions

"""The JSON and JSON Lines files of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from plugrl_protocol.errors import PlugRLError

FORMAT_VERSION = 1


def _as_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


json_encoder = msgspec.json.Encoder(enc_hook=_as_builtin)
"""Writes NaN and infinities as null."""


def write_json(path: Path, content: dict[str, Any]) -> None:
    encoded = json_encoder.encode({"format_version": FORMAT_VERSION} | content)
    write_whole(path, msgspec.json.format(encoded) + b"\n")


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(content)
    draft.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise PlugRLError(f"{path} is damaged: {error}") from error
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise PlugRLError(
            f"{path} has format version {version}, and this PlugRL reads {FORMAT_VERSION}"
        )
    return content


def recover_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Read a JSON Lines file to append to it, cutting off a last line that a kill left partial."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode("utf-8-sig").strip()
                row = msgspec.json.decode(text, type=dict[str, Any]) if text else None
            except (msgspec.DecodeError, UnicodeError) as error:
                if line.endswith(b"\n"):
                    raise PlugRLError(f"{path} is damaged at line {number}: {error}") from error
                file.truncate(file.tell() - len(line))
                return
            if row is not None:
                yield row
            if not line.endswith(b"\n"):
                file.write(b"\n")

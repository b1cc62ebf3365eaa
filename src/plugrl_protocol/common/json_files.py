"""The JSON and JSON Lines files of a run."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from plugrl_protocol.errors import PlugRLError

FORMAT_VERSION = 1
_BLOCK_BYTES = 2**20


def _as_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


json_encoder = msgspec.json.Encoder(enc_hook=_as_builtin)
"""Writes NaN and infinities as null."""


def write_json(path: Path, content: dict[str, Any]) -> None:
    encoded = json_encoder.encode({"format_version": FORMAT_VERSION} | content)
    write_whole(path, msgspec.json.format(encoded) + b"\n")


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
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


def read_blocks(path: Path, row_type: Any) -> Iterator[list[Any]]:
    """The rows, some thousands at a time, less a last one that is not yet whole."""
    if not path.exists():
        return
    decode, number = msgspec.json.Decoder(row_type).decode, 0
    with path.open("rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            rows = []
            for line in lines:
                number += 1
                try:
                    rows.append(decode(line))
                except (msgspec.DecodeError, UnicodeError) as error:
                    if not line.endswith(b"\n"):
                        # Reading on could give the rest of this line as another.
                        yield rows
                        return
                    if line.strip():
                        raise PlugRLError(f"{path} is damaged at line {number}: {error}") from error
            yield rows


def recover_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Read a JSON Lines file to append to it, cutting off a last line that a kill left partial."""
    count = 0
    for block in read_blocks(path, dict[str, Any]):
        count += len(block)
        yield from block
    if not path.exists():
        return
    with path.open("r+b") as file:
        last, whole = b"\n", 0
        for last in file:
            whole += last.endswith(b"\n") and bool(last.removeprefix(codecs.BOM_UTF8).strip())
        if count > whole:  # The last row was read, and lacks only its newline.
            file.write(b"\n")
        elif not last.endswith(b"\n"):
            file.truncate(file.tell() - len(last))

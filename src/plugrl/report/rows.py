"""Reading a JSON Lines file that may be huge, and may still be growing."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from plugrl_protocol.errors import PlugRLError

_BLOCK_BYTES = 2**20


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

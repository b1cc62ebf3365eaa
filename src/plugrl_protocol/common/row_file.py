"""Appends rows to a file, holding on to those that a full disk will not take."""

import logging
import tempfile
from pathlib import Path

from plugrl_protocol.errors import PlugRLError

_log = logging.getLogger(__name__)
_MOST_HELD_BYTES = 2**28


class RowFile:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab", buffering=0)
        self._held = bytearray()
        self._problem: str | None = None

    def append(self, lines: bytes) -> None:
        self._held += lines
        self._write()
        if len(self._held) > _MOST_HELD_BYTES:
            raise PlugRLError(f"Cannot write {self._path}: {self._problem}")

    def close(self) -> None:
        with self._file:
            self._write()
        if self._held:
            with tempfile.NamedTemporaryFile(
                prefix="plugrl-", suffix=".jsonl", delete=False
            ) as spare:
                spare.write(self._held)
            raise PlugRLError(
                f"Cannot write {self._path}: {self._problem}. "
                f"The rows that it lacks are in {spare.name}; append them to it"
            )

    def _write(self) -> None:
        written = 0
        try:
            while written < len(self._held):
                written += self._file.write(self._held[written:])
        except OSError as error:
            if self._problem is None:
                _log.warning(
                    "Cannot write %s: %s. Its rows wait in memory", self._path, error.strerror
                )
            self._problem = error.strerror
            whole = self._held.rfind(b"\n", 0, written) + 1
            if whole < written:  # Leave no half of a row.
                self._file.truncate(self._file.tell() - (written - whole))
            written = whole
        del self._held[:written]

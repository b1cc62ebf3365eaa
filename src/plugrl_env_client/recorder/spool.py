"""A sequence of equally shaped arrays, kept on disk so that memory stays flat."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

_BUFFER_BYTES = 2**16
_numbers = itertools.count()


class Spool:
    """Holds no file open, since thousands of episodes may be under way."""

    def __init__(self, folder: Path, first: np.ndarray) -> None:
        self._file = folder / f"{next(_numbers)}.spool"
        self._shape, self._dtype = first.shape, first.dtype
        self._buffer, self._count = bytearray(), 0

    def append(self, array: np.ndarray) -> None:
        if array.shape != self._shape:
            raise ValueError(f"a shape changed from {self._shape} to {array.shape} in mid-episode")
        if not np.can_cast(array.dtype, self._dtype):
            self._widen(np.promote_types(array.dtype, self._dtype))
        self._buffer += array.astype(self._dtype, copy=False).tobytes()
        self._count += 1
        if len(self._buffer) > _BUFFER_BYTES:
            self._flush()

    def drain(self) -> Iterator[np.ndarray]:
        self._flush()
        size = self._file.stat().st_size // self._count
        with self._file.open("rb") as file:
            self._file.unlink()
            for _ in range(self._count):
                yield np.ndarray(self._shape, self._dtype, file.read(size))

    def drain_as_npy(self, target: IO[bytes]) -> None:
        header = {
            "descr": self._dtype.str,
            "fortran_order": False,
            "shape": (self._count, *self._shape),
        }
        np.lib.format.write_array_header_1_0(target, header)
        if self._file.exists():
            with self._file.open("rb") as file:
                self._file.unlink()
                shutil.copyfileobj(file, target)
        target.write(self._buffer)

    def _widen(self, dtype: np.dtype) -> None:
        """As when `reset` gives integer zeros, and `step` floats."""
        wider = Spool(self._file.parent, np.zeros(self._shape, dtype))
        for array in self.drain():
            wider.append(array)
        self._file, self._dtype, self._buffer = wider._file, dtype, wider._buffer

    def _flush(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            file.write(self._buffer)
        self._buffer.clear()

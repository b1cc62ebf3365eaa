"""What a worker tells the process that keeps the results."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from plugrl_protocol.common.json_files import json_encoder
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import Endings

ROW_KEYS = ("episode", "return", "length", "terminated", "success", "process", "env")
_REPORT_EVERY_S = 0.2
# Enough rows to spread the cost of a call, and few enough not to leave the server waiting.
_ENCODE_ROWS = 256
_VERDICTS = np.array([False, True, None])


@dataclass(slots=True)
class Timing:
    env_steps: int = 0
    infer_calls: int = 0
    feedback_calls: int = 0
    infer_wait_s: float = 0.0
    env_step_s: float = 0.0
    feedback_s: float = 0.0


@dataclass(slots=True)
class Progress:
    """A worker's totals so far."""

    timing: Timing = field(default_factory=Timing)
    first_action_at: float = 0.0
    last_step_at: float = 0.0
    errors: int = 0
    """Episodes that a lost connection broke off, to be run again."""
    reconnects: int = 0
    running: int = 0
    """Episodes that have started and not finished."""
    planned: int | None = None
    is_assigned: bool = False
    server: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Report:
    process_id: int
    lines: bytes
    """New rows of `episodes.jsonl`."""
    results: list[np.ndarray]
    """The id, return, length and success of each."""
    progress: Progress


class Reporter:
    """Turns finished episodes into rows, and passes them on a few times a second."""

    def __init__(self, process_id: int, post: Callable[[Report], None]) -> None:
        self.progress = Progress()
        self.due_at = 0.0
        self.episodes = 0
        self._process_id, self._post = process_id, post
        self._epoch = time.time() - time.perf_counter()
        self._batches: list[tuple[np.ndarray, ...]] = []
        self._waiting = 0
        self._info_keys: tuple[str, ...] = ()
        self._lines: list[bytes] = []
        self._results: list[tuple[np.ndarray, ...]] = []

    def add(
        self, ids: np.ndarray, slots: np.ndarray, endings: Endings, info: dict[str, np.ndarray]
    ) -> None:
        if (keys := tuple(info)) != self._info_keys:
            self._encode()
            self._info_keys = keys
        results = endings.returns, endings.lengths, endings.terminated, endings.success
        self._batches.append((ids, *results, slots, *info.values()))
        self.episodes += len(ids)
        self._waiting += len(ids)
        if self._waiting >= _ENCODE_ROWS:
            self._encode()

    def report(self) -> None:
        self.due_at = time.perf_counter() + _REPORT_EVERY_S
        self._encode()
        results = _columns(self._results or [(np.zeros(0),) * 4])
        lines, self._lines, self._results = b"".join(self._lines), [], []
        progress = replace(self.progress, timing=replace(self.progress.timing))
        progress.first_action_at += self._epoch
        progress.last_step_at += self._epoch
        self._post(Report(self._process_id, lines, results, progress))

    def _encode(self) -> None:
        if not self._batches:
            return
        columns = _columns(self._batches)
        self._batches, self._waiting = [], 0
        sound = np.isfinite(columns[1])
        broken = columns[0][~sound]
        if len(broken):
            columns = [column[sound] for column in columns]
        ids, returns, lengths, terminated, success, slots, *info = columns
        verdicts = _VERDICTS[np.fmin(success, 2).astype(np.intp)]
        values = [column.tolist() for column in (ids, returns, lengths, terminated, verdicts)]
        others = [column.tolist() for column in (slots, *info)]
        rows = map(_row_type(self._info_keys), *values, itertools.repeat(self._process_id), *others)
        self._lines.append(json_encoder.encode_lines(rows))
        self._results.append((ids, returns, lengths, success))
        if len(broken):
            raise PlugRLError(f"The env gave a reward that is not finite in episode {broken[0]}")


def _columns(batches: list[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*batches, strict=True)]


@functools.lru_cache(maxsize=64)
def _row_type(info_keys: tuple[str, ...]) -> Any:
    # Structs encode several times faster than dicts. The names need not be identifiers.
    names = {f"field{index}": key for index, key in enumerate(ROW_KEYS + info_keys)}
    return msgspec.defstruct("Row", list(names), rename=names, gc=False)

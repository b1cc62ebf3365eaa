"""What a worker tells the process that keeps the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from plugrl_env_client.runner.rows import Block, Ended, encode
from plugrl_protocol.spaces import ActionSpace

_REPORT_EVERY_S = 0.2
# Enough rows to spread the cost of a call, and few enough not to leave the server waiting.
_ENCODE_ROWS = 256


@dataclass(slots=True)
class Timing:
    env_steps: int = 0
    infer_calls: int = 0
    feedback_calls: int = 0
    infer_wait_s: float = 0.0
    env_step_s: float = 0.0
    feedback_s: float = 0.0
    render_s: float = 0.0
    record_s: float = 0.0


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
    next_id: int = 0
    """Beyond those of all the episodes that have started."""
    is_assigned: bool = False
    server_seed: int | None = None
    """The base seed, if the server chose it."""
    action_space: ActionSpace | None = None
    is_connected: bool = False
    is_run_over: bool = False
    """The server has said that its run is finished."""
    reference_returns: tuple[float, float] | None = None
    server: dict[str, Any] = field(default_factory=dict)

    @property
    def is_one_off(self) -> bool:
        """Whether rows must be written before the server hears of them, and so stops assigning."""
        return self.is_assigned and self.server.get("training") is not True


@dataclass(slots=True)
class Recording:
    place: str
    """Where it belongs in its process's folder."""
    episode: Ended | None = None
    """Its row, which is written with the link once the files are in place."""
    number: int = 0
    staged: Path | None = None
    problem: str | None = None
    statistics: dict[str, Any] | None = None


@dataclass(slots=True)
class Report:
    process_id: int
    blocks: list[Block]
    recordings: list[Recording]
    progress: Progress


class Reporter:
    """Turns finished episodes into rows, and passes them on a few times a second."""

    def __init__(self, process_id: int, post: Callable[[Report], None]) -> None:
        self.progress = Progress()
        self.recordings: list[Recording] = []
        self.due_at = 0.0
        self._process_id, self._post = process_id, post
        self._epoch = time.time() - time.perf_counter()
        self._batches: list[Ended] = []
        self._waiting = 0
        self._blocks: list[Block] = []

    def add(self, ended: Ended) -> None:
        if self._batches and list(ended.more) != list(self._batches[0].more):
            self._encode()
        self._batches.append(ended)
        self._waiting += len(ended.ids)
        if self._waiting >= _ENCODE_ROWS:
            self._encode()

    def report(self) -> None:
        # More often at first, so that even a worker that soon dies is seen to get somewhere.
        now = time.perf_counter()
        self.due_at = now + min((now - (self.progress.first_action_at or now)) / 2, _REPORT_EVERY_S)
        self._encode()
        progress = replace(self.progress, timing=replace(self.progress.timing))
        progress.first_action_at += self._epoch
        progress.last_step_at += self._epoch
        report = Report(self._process_id, self._blocks, self.recordings, progress)
        self._blocks, self.recordings = [], []
        self._post(report)

    def _encode(self) -> None:
        batches, self._batches = self._batches, []
        if self._waiting:
            self._waiting = 0
            self._blocks.append(encode(batches, self._process_id))

"""The episode that each env slot is playing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plugrl_env_client.runner import info as infos
from plugrl_env_client.runner.reports import Reporter
from plugrl_env_client.runner.rows import NORMALIZED, TASK, Ended, normalized
from plugrl_protocol.messages import Endings
from plugrl_protocol.observation import Text
from plugrl_protocol.rows import Rows, any_of


class Slots:
    def __init__(self, count: int, success_threshold: float | None, reporter: Reporter) -> None:
        self.playing = np.zeros(count, bool)
        self.episode_ids = np.zeros(count, np.int64)
        self.seeds = np.zeros(count, np.int64)
        self.chunks = np.zeros(count, np.int64)
        self.lengths = np.zeros(count, np.int64)
        self._returns = np.zeros(count)
        # An episode succeeds if any step does. NaN is unknown, and `info` has the last word.
        self._said, self._reached = np.full((2, count), np.nan)
        self._tasks: np.ndarray | None = None
        self.finished = 0
        self.hold_back: Callable[[Ended], Ended] | None = None
        """Keeps the rows that someone else will report, and returns the others."""
        self._threshold, self._reporter = success_threshold, reporter
        self._timing = reporter.progress.timing
        self._unsettled: list[tuple[slice | np.ndarray, np.ndarray]] = []

    def start(self, slots: np.ndarray, episode_ids: np.ndarray, seeds: np.ndarray) -> None:
        self.settle()
        self.playing[slots] = True
        self.episode_ids[slots], self.seeds[slots] = episode_ids, seeds
        self.chunks[slots] = self.lengths[slots] = self._returns[slots] = 0
        self._said[slots] = self._reached[slots] = np.nan

    def name_tasks(self, slots: np.ndarray, text: Text) -> None:
        """An episode's task is the text that it starts with, unless its `info` names one."""
        if self._tasks is None:
            self._tasks = np.full(len(self.playing), None)
        is_shared = text is None or isinstance(text, str)
        self._tasks[slots] = infos.plain(text if is_shared else np.asarray(text, str)[slots])

    @property
    def has_tasks(self) -> bool:
        return self._tasks is not None

    def record(
        self,
        rows: Rows,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: dict[Any, Any],
        whole_batch_info: bool = False,
    ) -> Endings | None:
        """Count one env step of `rows`, and report the episodes that it ended."""
        at = rows.at
        self._timing.env_steps += rows.count
        self._unsettled.append((at, rewards))
        info_count = len(self.playing) if whole_batch_info else rows.count
        if "success" in info and (given := infos.column(info, "success", info_count)) is not None:
            said = infos.as_success(given[at] if whole_batch_info else given)
            self._said[at] = np.fmax(self._said[at], said)
        if self._threshold is not None:
            self._reached[at] = np.fmax(self._reached[at], rewards >= self._threshold)
        if not (any_of(terminated) or any_of(truncated)):
            return None
        self.settle()
        positions = (terminated | truncated).nonzero()[0]
        slots = rows.ids[positions]
        self.playing[slots] = False
        success = self._said[slots]
        if self._threshold is not None:
            success = np.where(np.isnan(success), self._reached[slots], success)
        returns, lengths = self._returns[slots], self.lengths[slots]
        endings = Endings(
            positions, terminated[positions], truncated[positions], returns, lengths, success
        )
        more = infos.scalars(info, info_count, slots if whole_batch_info else positions)
        if self._tasks is not None and TASK not in more:
            more[TASK] = self._tasks[slots]
        if references := self._reporter.progress.reference_returns:
            more[NORMALIZED] = normalized(returns, references)
        ended = Ended(
            self.episode_ids[slots], returns, lengths, endings.terminated, success, slots, more
        )
        self.finished += len(slots)
        self._reporter.add(self.hold_back(ended) if self.hold_back else ended)
        return endings

    def settle(self) -> None:
        """Add up the steps recorded since last time, best done while the server is acting."""
        for at, rewards in self._unsettled:
            self._returns[at] += rewards
            self.lengths[at] += 1
        self._unsettled.clear()

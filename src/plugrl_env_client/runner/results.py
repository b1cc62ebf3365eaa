"""`episodes.jsonl`, `summary.json` and the progress bar."""

import array
import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_env_client.runner.reports import Progress, Report, Timing
from plugrl_protocol.common.console import progress_bar
from plugrl_protocol.common.json_files import recover_rows, write_json
from plugrl_protocol.common.tally import Tally
from plugrl_protocol.errors import PlugRLError

EPISODES, SUMMARY = "episodes.jsonl", "summary.json"


def earlier_episodes(folder: Path) -> tuple[np.ndarray, Tally]:
    """The ids and the statistics of the episodes that a run has recorded."""
    values = array.array("d")
    ids = array.array("q")
    try:
        for row in recover_rows(folder / EPISODES):
            ids.append(row["episode"])
            success = np.nan if row["success"] is None else row["success"]
            values.extend((row["return"], row["length"], success))
    except (KeyError, TypeError) as error:
        raise PlugRLError(f"{folder / EPISODES} has a damaged row: {error!r}") from error
    return np.array(ids), Tally.of(*np.array(values).reshape(-1, 3).T)


class Results:
    def __init__(
        self, folder: Path, earlier: Tally, done: np.ndarray, workers: int, show_progress: bool
    ) -> None:
        self._folder, self._worker_count = folder, workers
        self._earlier_steps = int(earlier.total_length)
        self._tally, self._done = earlier, done
        self._assigned: dict[str, set[int]] = {}
        self._workers: dict[int, Progress] = {}
        self._file = (folder / EPISODES).open("ab")
        self._bar = progress_bar(None, "episodes", show_progress, earlier.episodes)

    def add(self, report: Report) -> None:
        if report.progress.is_assigned:
            self._drop_repeats(report)
        self._file.write(report.lines)
        self._file.flush()
        self._tally.add(tally := Tally.of(*report.results[1:]))
        self._workers[report.process_id] = report.progress
        plans = [worker.planned for worker in self._workers.values() if worker.planned is not None]
        if len(plans) == self._worker_count:
            self._bar.total = sum(plans)
        if (mean := self._tally.mean_return) is not None:
            self._bar.set_postfix_str(f"mean return {mean:.5g}", refresh=False)
        self._bar.update(tally.episodes)

    def _drop_repeats(self, report: Report) -> None:
        """A server assigns an episode again if it did not hear the end, or has restarted."""
        earlier = () if self._assigned else self._done.tolist()
        held = self._assigned.setdefault(str(report.progress.server.get("run_id")), set(earlier))
        is_new = np.zeros(len(report.results[0]), bool)
        for row, episode in enumerate(report.results[0].tolist()):
            is_new[row] = episode not in held
            held.add(episode)
        report.lines = b"".join(itertools.compress(report.lines.splitlines(keepends=True), is_new))
        report.results = [column[is_new] for column in report.results]

    def close(self, about: dict[str, Any]) -> str:
        """Write the summary, and return the gist of it."""
        self._bar.close()
        self._file.close()
        tally, workers = self._tally, self._workers.values()
        timing = _timing(workers)
        server = next((worker.server for worker in workers), {})
        summary = about | {
            "episodes": tally.episodes,
            "unfinished_episodes": sum(worker.running for worker in workers),
            "errors": sum(worker.errors for worker in workers),
            "reconnects": sum(worker.reconnects for worker in workers),
            "env_steps": self._earlier_steps + timing["env_steps"],
            "mean_return": tally.mean_return,
            "mean_return_ci95": tally.return_interval(),
            "mean_length": tally.mean_length,
            "success_rate": tally.success_rate,
            "success_rate_ci95": tally.success_interval(),
            "steps_per_second": timing["effective_fps"],
            "action_selection": server.get("action_selection"),
            "timing": timing,
        }
        write_json(self._folder / SUMMARY, summary)
        return _describe(tally, summary)


def _timing(workers: Iterable[Progress]) -> dict[str, Any]:
    """Counts and seconds summed over the workers, beside the wall-clock time."""
    active = [worker for worker in workers if worker.timing.env_steps]
    timing: dict[str, Any] = {
        field.name: sum(getattr(worker.timing, field.name) for worker in active)
        for field in dataclasses.fields(Timing)
    }
    began = min((worker.first_action_at for worker in active), default=0.0)
    seconds = max((worker.last_step_at for worker in active), default=0.0) - began
    speed = timing["env_steps"] / seconds if seconds > 0 else None
    return timing | {"collect_time_s": seconds, "effective_fps": speed}


def _describe(tally: Tally, summary: dict[str, Any]) -> str:
    parts = [str(tally)]
    if summary["action_selection"]:
        parts.append(f"{summary['action_selection']} actions")
    if summary["steps_per_second"]:
        parts.append(f"{summary['steps_per_second']:,.0f} env steps/s")
    if summary["unfinished_episodes"]:
        parts.append(f"{summary['unfinished_episodes']:,} unfinished episodes left out")
    return ", ".join(parts)

"""`episodes.jsonl`, `summary.json` and the progress bar."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.recorder.shelf import Shelf, clear_staging
from plugrl_env_client.runner.reports import Progress, Report, Timing
from plugrl_env_client.runner.rows import RECORDING, Block, Outcomes, encode
from plugrl_env_client.runner.scores import Scores
from plugrl_protocol.common.console import progress_bar
from plugrl_protocol.common.json_files import write_json
from plugrl_protocol.common.row_file import RowFile

EPISODES, SUMMARY = "episodes.jsonl", "summary.json"


class Results:
    """`earlier` has the episodes of the run that is being resumed, by process."""

    def __init__(
        self,
        folder: Path,
        config: ClientConfig[Any],
        process_ids: list[int],
        earlier: dict[int, Outcomes],
        show_progress: bool,
        rows_interact: bool,
    ) -> None:
        self._folder, self._worker_count, self._earlier = folder, len(process_ids), earlier
        self._scores = Scores(rows_interact)
        self._shelves = {
            p: Shelf(folder, p, config) for p in process_ids if config.recorder.covers(p)
        }
        for process_id, outcomes in earlier.items():
            self._count(process_id, outcomes)
        self._earlier_steps = int(self._scores.total.total_length)
        self._assigned: dict[str, set[int]] = {}
        self._workers: dict[int, Progress] = {}
        self._retired: dict[int, list[Progress]] = collections.defaultdict(list)
        (folder / SUMMARY).unlink(missing_ok=True)  # A kill must not leave an earlier sitting's.
        self._file = RowFile(folder / EPISODES)
        self._bar = progress_bar(None, "episodes", show_progress, self._scores.total.episodes)

    def add(self, report: Report) -> None:
        process_id, blocks = report.process_id, list(report.blocks)
        if not (self._workers or self._retired):
            # The bar's rate counts from the first action, not from now.
            self._bar.start_t = self._bar.last_print_t = report.progress.first_action_at
        self._workers[process_id] = report.progress
        is_one_off, run_id = report.progress.is_one_off, str(report.progress.server.get("run_id"))
        if is_one_off:
            blocks = [self._without_repeats(block, run_id) for block in blocks]
        for recording in report.recordings:
            episode = recording.episode
            if is_one_off and episode and not self._are_new(episode.ids, run_id)[0]:
                continue  # Its files go with the staging folder.
            link = self._shelves[process_id].place(recording)
            if episode:
                episode.more |= {RECORDING: np.array([link])} if link else {}
                blocks.append(encode([episode], process_id))
        if blocks:
            block = Block.join(blocks)
            self._count(process_id, block.outcomes)
            self._file.append(block.lines)
        plans = [worker.planned for worker in self._workers.values() if worker.planned is not None]
        if len(plans) == self._worker_count:
            self._bar.total = sum(plans)
        if (mean := self._scores.total.mean_return) is not None:
            self._bar.set_postfix_str(f"mean return {mean:.5g}", refresh=False)
        self._bar.update(self._scores.total.episodes - self._bar.n)

    def retire(self, process_id: int) -> None:
        """Close the account of a worker that crashed. Its episodes are errors, not results."""
        last = self._workers.pop(process_id, Progress())
        last.errors, last.running = last.errors + last.running, 0
        self._retired[process_id].append(last)

    def _count(self, process_id: int, outcomes: Outcomes) -> None:
        self._scores.add(outcomes)
        if shelf := self._shelves.get(process_id):
            shelf.count(outcomes)

    def _are_new(self, ids: np.ndarray, run_id: str) -> np.ndarray:
        """A server assigns an episode again if it did not hear the end, or has restarted."""
        earlier = () if self._assigned else (x.ids.tolist() for x in self._earlier.values())
        held = self._assigned.setdefault(run_id, set(itertools.chain(*earlier)))
        is_new = np.zeros(len(ids), bool)
        for row, episode in enumerate(ids.tolist()):
            is_new[row] = episode not in held
            held.add(episode)
        return is_new

    def _without_repeats(self, block: Block, run_id: str) -> Block:
        is_new = self._are_new(block.outcomes.ids, run_id)
        lines = b"".join(itertools.compress(block.lines.splitlines(keepends=True), is_new))
        return Block(lines, block.outcomes.take(is_new))

    def close(self, about: dict[str, Any]) -> dict[str, Any]:
        """Write the summaries, and return the run's."""
        self._bar.close()
        clear_staging(self._folder)  # First, as it may free the room that the last rows need.
        self._file.close()
        workers = [*self._workers.values(), *itertools.chain(*self._retired.values())]
        timing = _timing(workers)
        server = next((worker.server for worker in workers if worker.server), {})
        references = next(filter(None, (worker.reference_returns for worker in workers)), None)
        summary = (
            about
            | self._scores.summary(references)
            | {
                "unfinished_episodes": sum(worker.running for worker in workers),
                "errors": sum(worker.errors for worker in workers),
                "reconnects": sum(worker.reconnects for worker in workers),
                "replaced_workers": sum(map(len, self._retired.values())),
                "recording_errors": sum(shelf.problems.total() for shelf in self._shelves.values()),
                "env_steps": self._earlier_steps + timing["env_steps"],
                "steps_per_second": timing["effective_fps"],
                "action_selection": server.get("action_selection"),
                "timing": timing,
            }
        )
        write_json(self._folder / SUMMARY, summary)
        for process_id, shelf in self._shelves.items():
            shelf.close(
                _timing([self._workers.get(process_id, Progress()), *self._retired[process_id]])
            )
        return summary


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

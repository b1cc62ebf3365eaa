"""`rollout/proc_*/`, as the process that keeps the results fills it."""

import collections
import contextlib
import itertools
import logging
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.runner.reports import Recording
from plugrl_env_client.runner.rows import Outcomes, verdicts
from plugrl_protocol.common.json_files import json_encoder, read_blocks, write_json, write_whole
from plugrl_protocol.common.tally import Tally

ROLLOUT, STAGING = "rollout", ".staging"
_log = logging.getLogger(__name__)


def clear_staging(run: Path) -> None:
    """Workers write there, so that a recording appears whole or not at all."""
    shutil.rmtree(run / STAGING, ignore_errors=True)


class _Row(msgspec.Struct):
    episode: int
    recording: Any = None


def clear_orphans(rows_file: Path) -> None:
    """An episode's row is written last, so a kill can leave its recording without one."""
    run = rows_file.parent
    if not (folders := list(run.glob(f"{ROLLOUT}/proc_*/sampled/ep_*/env_*"))):
        return
    rows = itertools.chain.from_iterable(read_blocks(rows_file, _Row))
    kept = {run / str(row.recording): row.episode for row in rows if row.recording}
    episodes = set(kept.values())

    def has_row(line: bytes) -> bool:
        try:
            return msgspec.json.decode(line, type=_Row).episode in episodes
        except msgspec.DecodeError:  # Half a line.
            return False

    for file in run.glob(f"{ROLLOUT}/proc_*/metrics/*.jsonl"):
        lines = filter(has_row, file.read_bytes().splitlines())
        write_whole(file, b"".join(line + b"\n" for line in lines))
    for folder in set(folders) - kept.keys():
        shutil.rmtree(folder)
    for parent in run.glob(f"{ROLLOUT}/proc_*/sampled/ep_*"):
        with contextlib.suppress(OSError):  # Unless it is empty.
            parent.rmdir()


class Shelf:
    """One process's folder."""

    def __init__(self, run: Path, process_id: int, config: ClientConfig[Any]) -> None:
        self.problems: collections.Counter[str] = collections.Counter()
        self._run, self._process_id, self._config = run, process_id, config.recorder
        self._folder = run / ROLLOUT / f"proc_{process_id:03d}"
        self._episodes, self._window = 0, np.zeros((3, 0))
        self._folder.mkdir(parents=True, exist_ok=True)
        manifest = {
            "exp_name": config.exp_name,
            "process_id": process_id,
            "total_processes": config.num_procs,
            "num_envs": config.num_envs,
            "args": config,
        }
        write_json(self._folder / "manifest.json", manifest)

    def count(self, outcomes: Outcomes) -> None:
        size = self._config.metric_window
        self._episodes += len(outcomes.ids)
        latest = [x[-size:] for x in (outcomes.returns, outcomes.lengths, outcomes.success)]
        self._window = np.hstack([self._window, latest])[:, -size:]

    def place(self, recording: Recording) -> str | None:
        """Move a recording into place. Returns its path within the run, if there is one."""
        link, problem = None, recording.problem
        try:
            if recording.staged is not None:
                wanted = self._folder / recording.place
                # A resumed run may come to a name again.
                others = (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2))
                target = next(x for x in itertools.chain([wanted], others) if not x.exists())
                target.parent.mkdir(parents=True, exist_ok=True)
                recording.staged.rename(target)
                link = target.relative_to(self._run).as_posix()
                self._describe(recording)
        except OSError as error:
            problem = error.strerror or str(error)
        if problem is not None:
            self.problems[problem] += 1
            if self.problems[problem] == 1 and len(self.problems) <= 3:
                _log.warning(
                    "Recording %s failed: %s. Results are not affected", recording.place, problem
                )
        return link

    def _describe(self, recording: Recording) -> None:
        if (episode := recording.episode) is None:
            return
        about = {
            "completed_episode": recording.number,
            "process_id": self._process_id,
            "env_id": episode.slots[0],
            "episode": episode.ids[0],
        }
        if self._config.record_episode_metrics:
            result = {
                "episode_return": episode.returns[0],
                "episode_success": verdicts(episode.success)[0],
            }
            self._append("episode_metrics.jsonl", about | result)
        if recording.statistics is not None:
            self._append("obs_stats.jsonl", about | recording.statistics)

    def _append(self, name: str, row: dict[str, Any]) -> None:
        (self._folder / "metrics").mkdir(exist_ok=True)
        with (self._folder / "metrics" / name).open("ab") as file:
            file.write(json_encoder.encode(row) + b"\n")

    def close(self, timing: dict[str, Any]) -> None:
        window = Tally.of(*self._window)
        summary = {
            "completed_episodes": self._episodes,
            "mean_return": window.mean_return,
            "mean_success_rate": window.success_rate,
            "timing": timing,
        }
        with contextlib.suppress(
            OSError
        ):  # The run's own summary says what is wrong with the disk.
            write_json(self._folder / "summary.json", summary)

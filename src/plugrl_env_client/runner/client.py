"""A whole run of the client, from claiming its folder to its summary."""

import logging
import secrets
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.recorder.shelf import ROLLOUT, STAGING, clear_orphans, clear_staging
from plugrl_env_client.recorder.video import find_ffmpeg
from plugrl_env_client.runner.plan import Remaining
from plugrl_env_client.runner.pool import Pool
from plugrl_env_client.runner.reports import Report
from plugrl_env_client.runner.results import EPISODES, SUMMARY, Results
from plugrl_env_client.runner.rows import read_outcomes
from plugrl_env_client.runner.run import Job, identity
from plugrl_env_client.runner.table import as_text
from plugrl_env_client.utils.registration import Family
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.console import note, say
from plugrl_protocol.common.json_files import json_encoder
from plugrl_protocol.common.run_folder import RunFolder, versions_of
from plugrl_protocol.errors import PlugRLError

_log = logging.getLogger(__name__)


def _results_in(folder: Path) -> list[Path]:
    return [folder / EPISODES, folder / SUMMARY, folder / ROLLOUT]


def run_client(
    family: Family, config: ClientConfig[Any], signals: Signals, quiet: bool = False
) -> None:
    """With `quiet`, another part of the command shows the progress and the outcome."""
    env_id = family.uid
    if config.recorder.films:
        find_ffmpeg()
    with RunFolder(config, "client", env_id, _results_in).claimed() as folder:
        earlier = {}
        if folder.saved is not None:
            _continue_from(folder.saved, env_id, config)
            earlier = read_outcomes(folder.path / EPISODES)
            clear_orphans(folder.path / EPISODES)
        done = np.concatenate([np.zeros(0, np.int64), *(part.ids for part in earlier.values())])
        clear_staging(folder.path)
        if config.runner.seed is None:
            config.runner.seed = secrets.randbelow(2**31)
        about: dict[str, Any] = {"env_id": env_id, "seed": config.runner.seed}
        about["simulators"] = versions_of(family.env_class.simulators)
        process_ids = [p for p in range(config.num_procs) if config.episodes_of(p) != 0]
        interact = family.env_class.rows_interact
        if interact and any((config.episodes_of(p) or 0) % config.num_envs for p in process_ids):
            _log.warning(
                "The envs of %s share a world, in which those without an episode are not steered. "
                "For true scores, give each process a multiple of --num-envs episodes",
                env_id,
            )
        results: Results | None = None
        replaced_early: list[int] = []
        # The last sitting may have been killed between its last row and its summary.
        lacks_summary = len(done) > 0 and not (folder.path / SUMMARY).exists()

        def take(report: Report) -> None:
            nonlocal results
            # Only once envs step, so that a start that fails costs no earlier results.
            is_due = report.progress.timing.env_steps or (lacks_summary and report.progress.planned)
            if results is None and is_due:
                if report.progress.server_seed is not None:
                    about["seed"] = report.progress.server_seed
                server = identity(report.progress.server)
                folder.record(
                    **about,
                    server=server,
                    env_file=None if family.is_built_in else family.file,
                    rows_interact=interact,
                    action_space=report.progress.action_space,
                )
                results = Results(folder.path, config, process_ids, earlier, not quiet, interact)
            if results is not None:
                while replaced_early:
                    results.retire(replaced_early.pop())
                results.add(report)

        def retire(process_id: int) -> None:
            shutil.rmtree(folder.path / STAGING / str(process_id), ignore_errors=True)
            (replaced_early.append if results is None else results.retire)(process_id)

        server, jobs = folder.saved["server"] if folder.saved else None, []
        for process_id in process_ids:
            remaining = Remaining(config.runner.first_episode + process_id, config.num_procs)
            remaining.strike(done)
            jobs.append(Job(family, config, process_id, remaining, server, quiet))
        try:
            Pool(jobs, take, retire).run(signals)
        finally:
            if results is None:
                clear_staging(folder.path)
            else:
                summary = results.close(about)
                (note if quiet else say)(f"{as_text(summary)}\nResults are in {folder.path}")
        if results is None and not quiet:
            say("No episode was run, so nothing was written")


def _continue_from(saved: dict[str, Any], env_id: str, config: ClientConfig[Any]) -> None:
    """Take the run's seed, and refuse settings that would mix two kinds of episode."""
    if config.runner.seed is None:
        config.runner.seed = saved["settings"]["runner"]["seed"]

    def defining(env_id: str, settings: dict[str, Any]) -> dict[str, Any]:
        runner = ("seed", "replan_steps", "max_episode_steps")
        flags = {f"--runner.{name}": settings["runner"][name] for name in runner}
        flags |= {f"--env.{name}": value for name, value in settings["env"].items()}
        flags |= {f"--openpi.{name}": value for name, value in settings.get("openpi", {}).items()}
        return {"the env id": env_id} | flags

    before = defining(saved["env_id"], saved["settings"])
    now = defining(env_id, msgspec.json.decode(json_encoder.encode(config)))
    for name, value in before.items():
        if now.get(name, value) != value:
            raise PlugRLError(
                f"Cannot resume: {name.replace('_', '-')} was {value!r} and is now {now[name]!r}"
            )

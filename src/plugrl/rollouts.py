"""`plugrl.rollout`."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_env_client import catalog
from plugrl_env_client.config import ClientConfig, OpenPiConfig, RecorderConfig, RunnerConfig
from plugrl_env_client.runner.client import run_client
from plugrl_env_client.runner.results import EPISODES, SUMMARY
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.json_files import read_blocks, read_json
from plugrl_protocol.common.run_folder import RUNS

Fields = dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    episodes: list[dict[str, Any]]
    """The rows of `episodes.jsonl`, in the order of their ids."""
    folder: Path

    def __repr__(self) -> str:
        mean = self.summary["mean_return"]
        return f"Result({len(self.episodes):,} episodes, mean return {mean}, in {self.folder})"


def rollout(
    env_id: str,
    *,
    env: Fields = None,
    runner: Fields = None,
    recorder: Fields = None,
    openpi: Fields = None,
    **flags: Any,
) -> Result:
    """Run the env client against a server. The arguments are its flags, grouped as they are."""
    family = catalog.find_family(env_id)
    catalog.require_installed(family)
    # A spawned worker would run a script without a `__main__` guard all over again.
    alone: Any = {"start_method": "inline"} if flags.get("num_procs", 1) == 1 else {}
    config = ClientConfig(
        env=family.config_class(**env or {}),
        runner=RunnerConfig(**alone | (runner or {})),
        recorder=RecorderConfig(**recorder or {}),
        openpi=OpenPiConfig(**openpi or {}),
        **flags,
    )
    run_client(family, config, Signals(), quiet=True)
    folder = (RUNS / str(config.exp_name)).resolve()
    rows = itertools.chain.from_iterable(read_blocks(folder / EPISODES, dict[str, Any]))
    return Result(read_json(folder / SUMMARY), sorted(rows, key=lambda row: row["episode"]), folder)

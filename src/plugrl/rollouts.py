"""`plugrl.rollout`."""

import itertools
import signal
import threading
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from plugrl_env_client import catalog
from plugrl_env_client.config import ClientConfig, OpenPiConfig, RecorderConfig, RunnerConfig
from plugrl_env_client.runner.client import run_client
from plugrl_env_client.runner.results import EPISODES, SUMMARY
from plugrl_protocol.common.command import Interrupted, Signals
from plugrl_protocol.common.json_files import read_blocks, read_json
from plugrl_protocol.common.run_folder import RUNS
from plugrl_protocol.errors import PlugRLError, unknown_name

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
    # It starts at once, and an env's exception reaches the caller and its debugger.
    alone: Any = {"start_method": "inline"} if flags.get("num_procs", 1) == 1 else {}
    groups = {
        "env": _build(family.config_class, env, "env setting"),
        "runner": _build(RunnerConfig, alone | (runner or {}), "runner setting"),
        "recorder": _build(RecorderConfig, recorder, "recorder setting"),
        "openpi": _build(OpenPiConfig, openpi, "openpi setting"),
    }
    config = _build(ClientConfig, flags | groups, "argument")
    # Held, so that an interrupt leaves whole results. Only the main thread may handle signals.
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with Signals().held([signal.SIGINT] * is_main) as signals:
            run_client(family, config, signals, quiet=True)
    except Interrupted:
        raise KeyboardInterrupt from None
    folder = (RUNS / str(config.exp_name)).resolve()
    if not (folder / SUMMARY).exists():
        raise PlugRLError("The server finished its run before any episode was played")
    rows = itertools.chain.from_iterable(read_blocks(folder / EPISODES, dict[str, Any]))
    return Result(read_json(folder / SUMMARY), sorted(rows, key=lambda row: row["episode"]), folder)


def _build(config_class: Any, given: Fields, kind: str) -> Any:
    types = {field.name: field.type for field in fields(config_class)}
    values = dict(given or {})
    for name, value in values.items():
        if name not in types:
            raise unknown_name(kind, name, types)
        if isinstance(value, str) and types[name] in (Path, Path | None):
            values[name] = Path(value)
    return config_class(**values)

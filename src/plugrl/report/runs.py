"""What a run's folder holds, whichever side wrote it and however the run ended."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from plugrl.report.curves import Curve, read_curves
from plugrl.report.episodes import Episodes, read_episodes
from plugrl_env_client.runner.results import EPISODES, SUMMARY
from plugrl_protocol.common.json_files import read_json
from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.configs import DummyConfig, EvalConfig
from plugrl_server.metrics import METRICS

T = TypeVar("T")


class Config(msgspec.Struct, kw_only=True):
    settings: dict[str, Any]
    seed: int | None
    command: list[str] = []
    versions: dict[str, str] = {}


class Client(Config):
    env_id: str
    server: dict[str, Any] = {}
    rows_interact: bool = False


class Server(Config):
    policy: str
    algorithm: str
    env: str | None = None


class Summary(msgspec.Struct):
    episodes: int
    timing: dict[str, float | None]
    unfinished_episodes: int = 0
    errors: int = 0
    recording_errors: int = 0
    steps_per_second: float | None = None
    action_selection: str | None = None


@dataclass(eq=False)
class Run:
    name: str
    folder: Path
    client: Client | None
    server: Server | None
    summary: Summary | None
    """Only if it covers exactly the rows."""
    is_training: bool
    episodes: Episodes
    curves: dict[str, Curve]

    @property
    def timing(self) -> dict[str, float]:
        known = self.summary.timing.items() if self.summary else ()
        return defaultdict(float, {key: value for key, value in known if value})


def read_runs(folders: list[Path]) -> list[Run]:
    names = [folder.resolve().name for folder in folders]
    return [
        _read_run(folder, name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names, strict=True)
    ]


def _read_run(folder: Path, name: str) -> Run:
    client = _read(folder / "client_config.json", Client)
    server = _read(folder / "server_config.json", Server)
    if client is None and server is None:
        cause = "has no client_config.json or server_config.json"
        cause = cause if folder.exists() else "does not exist"
        raise PlugRLError(f"{folder} is not a run: it {cause}; name a folder like runs/<exp-name>")
    episodes = read_episodes(folder / EPISODES, client is not None and client.rows_interact)
    summary = _read(folder / SUMMARY, Summary)
    learns = server is not None and server.algorithm not in (DummyConfig.name, EvalConfig.name)
    return Run(
        name=name,
        folder=folder,
        client=client,
        server=server,
        summary=summary if summary and summary.episodes == episodes.rows else None,
        is_training=client.server.get("training") is True if client else learns,
        episodes=episodes,
        curves=read_curves(folder / METRICS) if learns else {},
    )


def _read(path: Path, schema: type[T]) -> T | None:
    try:
        return msgspec.convert(read_json(path), schema) if path.exists() else None
    except msgspec.ValidationError as error:
        raise PlugRLError(f"{path} is damaged: {error}") from error

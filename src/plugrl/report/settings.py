"""Runs' settings as flags: where they differ, and which runs are alike."""

import json
import re
import shlex
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from plugrl.report.runs import Run

Settings = dict[str, Any]

_INCIDENTAL = re.compile(
    r"\w+ (command|version .*|--recorder\..*|--show-.*|--(server-)?(host|port)|--(runner\.)?seed"
    r"|--(exp-name|resume|overwrite|log-level|checkpoint-base-dir|allow-unauthenticated)"
    r"|--(connect-timeout|feedback-wait-timeout|reconnect-on-server-stop|reuse-feedback-obs)"
    r"|--runner\.(first-episode|start-method|use-env-lock)|--ray-.*|--render-gpus"
    r"|--track\..*|--tls-.*|--max-(message-mib|buffered-mib|connections)|--(peer|hoard)-timeout"
    r"|--runner\.hang-timeout|--save-every-seconds|--keep-checkpoints"
    r"|--policy\.(device|cpu-threads)|--algo\.save-interval)"
)
"""What can differ between repeats of one experiment."""


def settings_of(run: Run) -> Settings:
    """By names such as `client --env.name`."""
    found: Settings = {}
    if run.client:
        found["client env id"] = run.client.env_id
    if run.server:
        found |= {"server policy": run.server.policy, "server algorithm": run.server.algorithm}
        found |= {} if run.client else {"server env": run.server.env}
    for side, config in (("client", run.client), ("server", run.server)):
        if config:
            found |= _flags(config.settings, f"{side} --")
            found |= {f"{side} version of {name}": x for name, x in config.versions.items()}
            found[f"{side} command"] = shlex.join(config.command)
    return found


def _flags(settings: Settings, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        # Deeper keys are a user's own, as in a dict of keyword arguments.
        name = prefix + (key if prefix.count(".") > 1 else key.replace("_", "-"))
        if isinstance(value, dict) and value:
            yield from _flags(value, f"{name}.")
        else:
            yield name, value


def as_text(settings: Settings, name: str) -> str:
    value = settings.get(name, "-")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def compare(runs: list[Run]) -> dict[str, dict[str, list[str]]]:
    """Each setting's value in each run, under `differing`, `incidental` (also so) or `shared`."""
    every = [settings_of(run) for run in runs]
    kinds: dict[str, dict[str, list[str]]] = {"differing": {}, "incidental": {}, "shared": {}}
    for name in dict.fromkeys(name for settings in every for name in settings):
        values = [as_text(settings, name) for settings in every]
        kind = "incidental" if _INCIDENTAL.fullmatch(name) else "differing"
        kinds["shared" if len(set(values)) == 1 else kind][name] = values
    return kinds


def experiment_of(run: Run) -> str:
    """Equal for runs that are repeats of one setting."""
    kept = {name: x for name, x in settings_of(run).items() if not _INCIDENTAL.fullmatch(name)}
    return json.dumps(kept, sort_keys=True)


def env_of(run: Run) -> str:
    if run.client is None:
        return (run.server.env if run.server else None) or "unknown env"
    settings = settings_of(run)
    name = settings.get("client --env.name")
    return f"{name} ({run.client.env_id})" if name else run.client.env_id


def episodes_of(run: Run) -> str | None:
    """Equal for evaluations in which an id means the same episode. None if that is unknown."""
    if run.client is None or run.is_training or run.client.seed is None:
        return None
    settings, seed = settings_of(run), run.client.seed
    env = {name: x for name, x in settings.items() if name.startswith("client --env.")}
    env.pop("client --env.render", None)
    limit = env.pop("client --env.max-episode-steps", None)
    limit = settings.get("client --runner.max-episode-steps") or limit
    return json.dumps([run.client.env_id, env, limit, seed], sort_keys=True)


def grouped(runs: list[Run], key: Callable[[Run], Hashable]) -> dict[Any, list[Run]]:
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups

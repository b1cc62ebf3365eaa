"""Reads the trajectories that runs have recorded, as demonstrations."""

import copy
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec
import numpy as np

from plugrl_protocol.common.json_files import read_json
from plugrl_protocol.errors import PlugRLError, ProtocolError, Refusal
from plugrl_protocol.observation import Observation, join_arrays
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import EnvDescription, Inputs

if TYPE_CHECKING:
    from plugrl_server.algorithm.cloning import Demonstrations

CLIENT_CONFIG = "client_config.json"


class _Recorded(msgspec.Struct):
    env_id: str
    action_space: ActionSpace
    settings: dict[str, Any]


class Trajectories:
    """The first run describes the env."""

    def __init__(self, runs: list[Path]) -> None:
        self.files = [file for run in runs for file in _files_of(run)]
        first, *others = map(_describe, runs)
        for run, other in zip(runs[1:], others, strict=True):
            if other.action_space != first.action_space:
                raise PlugRLError(
                    f"{run} has {other.action_space}, but {runs[0]} has {first.action_space}"
                )
        self._config, self._space = read_json(runs[0] / CLIENT_CONFIG), first.action_space
        self.env = EnvDescription(first.env_id, _load(self.files[0], self._space)[0], self._space)

    def config_for_clone(self) -> dict[str, Any]:
        """What tells `plugrl eval` the env. How the teacher's chunks were cut is no part of it."""
        config = copy.deepcopy(self._config)
        config["settings"].get("runner", {})["replan_steps"] = None
        return config | {"server": {"training": True}}

    def read(self, inputs: Inputs, horizon: int) -> "Demonstrations":
        from plugrl_server.algorithm.cloning import Demonstrations, chunks_of

        seen, chunks = [], []
        for file in self.files:
            observation, actions = _load(file, self._space)
            try:
                seen.append(inputs.select(observation))
            except Refusal as error:
                raise PlugRLError(f"{file}: {error}") from error
            chunks.append(chunks_of(actions, horizon))
        return Demonstrations(join_arrays(seen), *map(np.concatenate, zip(*chunks, strict=True)))


def _files_of(run: Path) -> list[Path]:
    if not run.is_dir():
        raise PlugRLError(f"{run} is not a folder; name a run, like runs/<exp-name>")
    if not (files := sorted(run.glob("rollout/*/sampled/*/*/trajectory.npz"))):
        raise PlugRLError(
            f"{run} has no trajectories; record some with --recorder.record-trajectory"
        )
    return files


def _describe(run: Path) -> _Recorded:
    try:
        return msgspec.convert(read_json(run / CLIENT_CONFIG), _Recorded)
    except (msgspec.ValidationError, ProtocolError) as error:
        raise PlugRLError(f"{run / CLIENT_CONFIG} does not describe the env: {error}") from error


def _load(file: Path, space: ActionSpace) -> tuple[Observation, np.ndarray]:
    """Each action of an episode, and what was seen before it."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as saved:
            parts = [(*name.partition("/")[::2], name) for name in saved]
            images, states = (
                {unquote(key): saved[name] for kind, key, name in parts if kind == wanted}
                for wanted in ("images", "states")
            )
            actions = saved["actions"]
        _check([*images.values(), *states.values()], actions, space)
        return Observation(images, states).take(np.arange(len(actions))), actions
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PlugRLError(f"{file} is damaged: {error}. Move its folder away") from error


def _check(seen: list[np.ndarray], actions: np.ndarray, space: ActionSpace) -> None:
    if not len(actions) or actions.shape[1:] != space.shape:
        raise ValueError(f"its actions have shape {actions.shape}, and the env takes {space}")
    if any(len(x) != len(actions) + 1 for x in seen):
        raise ValueError(f"its {len(actions)} actions need {len(actions) + 1} observations")
    # A continuous action may leave its bounds, as some teachers leave the clipping to the env.
    is_valid = np.isfinite(actions)
    if space.discrete:
        is_valid &= actions == actions.round().clip(*space.bounds())
    if not is_valid.all():
        raise ValueError(f"it has the action {actions[~is_valid][0]}, and the env takes {space}")

"""Reads the trajectories that runs have recorded, as demonstrations."""

import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import msgspec
import numpy as np

from plugrl_protocol.common.json_files import read_json
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.observation import Observation, join_arrays
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import EnvDescription, Inputs

if TYPE_CHECKING:
    from plugrl_server.algorithm.cloning import Demonstrations


class Trajectories:
    """The first run describes the env."""

    def __init__(self, runs: list[Path]) -> None:
        self.files: list[Path] = []
        for run in runs:
            if not (found := sorted(run.glob("rollout/*/sampled/*/*/trajectory.npz"))):
                raise PlugRLError(
                    f"{run} has no trajectories; record some with --recorder.record-trajectory"
                )
            self.files += found
        self.config, *others = (read_json(run / "client_config.json") for run in runs)
        if any(x.get("action_space") != self.config.get("action_space") for x in others):
            raise PlugRLError("The runs have different action spaces")
        space = msgspec.convert(self.config.get("action_space"), ActionSpace | None)
        self.env = EnvDescription(self.config["env_id"], _load(self.files[0])[0], space)

    def read(self, inputs: Inputs, horizon: int) -> "Demonstrations":
        from plugrl_server.algorithm.cloning import Demonstrations, chunks_of

        seen, chunks = [], []
        for file in self.files:
            observation, actions = _load(file)
            seen.append(inputs.select(observation.take(np.arange(len(actions)))))
            chunks.append(chunks_of(actions, horizon))
        return Demonstrations(join_arrays(seen), *map(np.concatenate, zip(*chunks, strict=True)))


def _load(file: Path) -> tuple[Observation, np.ndarray]:
    try:
        with np.load(file) as saved:
            parts = [(*name.partition("/")[::2], name) for name in saved]
            images, states = (
                {unquote(key): saved[name] for kind, key, name in parts if kind == wanted}
                for wanted in ("images", "states")
            )
            return Observation(images, states), saved["actions"]
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PlugRLError(f"{file} is damaged: {error}") from error

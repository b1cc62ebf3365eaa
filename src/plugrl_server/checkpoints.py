"""Checkpoint folders: finding, reading and writing them."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from plugrl_protocol.common.json_files import read_json, write_json
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_server.policy.spec import PolicySpec

MODEL, LEARNER, ABOUT = "model.safetensors", "learner.safetensors", "checkpoint.json"
FOLDER = "checkpoints"


@dataclass
class Checkpoint:
    algorithm: str
    policy: PolicySpec
    step: int
    updates: int
    env_steps: int
    path: Path = field(default_factory=Path)

    def save(self, folder: Path, files: dict[str, bytes]) -> None:
        """Write `folder/<step>/`, which appears whole or not at all."""
        self.path, draft = folder / str(self.step), folder / ".partial"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        write_json(
            draft / ABOUT, {key: value for key, value in vars(self).items() if key != "path"}
        )
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        draft.rename(self.path)


def steps_in(folder: Path) -> list[Path]:
    """The step folders, and nothing else that a user may keep there."""
    return [path for path in folder.glob("*") if path.name.isdecimal() and _is_step(path)]


def _is_step(path: Path) -> bool:
    return (path / ABOUT).exists() or (path / MODEL).exists()


def latest(folder: Path) -> Checkpoint | None:
    steps = steps_in(folder)
    return _read(max(steps, key=lambda path: int(path.name))) if steps else None


def find(path: Path) -> Checkpoint:
    """The checkpoint in a step folder, or the latest of a run folder or a folder of steps."""
    if not path.is_dir():
        raise PlugRLError(f"{path} is not a folder; give a run folder or one of its checkpoints")
    if _is_step(path):
        return _read(path)
    folders = [path / FOLDER, path]
    if (config := path / "server_config.json").exists():
        folders.insert(0, path / read_json(config)["checkpoints"])
    for folder in folders:
        if found := latest(folder):
            return found
    raise PlugRLError(f"{path} has no checkpoint")


def _read(path: Path) -> Checkpoint:
    try:
        checkpoint = msgspec.convert(read_json(path / ABOUT), Checkpoint)
    except (OSError, msgspec.ValidationError, ProtocolError) as error:
        raise PlugRLError(f"The checkpoint {path} is damaged: {error}") from error
    checkpoint.path = path
    return checkpoint

"""Checkpoint folders: finding, reading and writing them."""

import contextlib
import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from plugrl_protocol.common.json_files import json_encoder, read_json, write_json, write_whole
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_server.policy.spec import PolicySpec

_DRAFT, _OWN_SUM = ".partial", "own_sha256"
MODEL, LEARNER, ABOUT = "model.safetensors", "learner.safetensors", "checkpoint.json"
REPLAY = "replay.safetensors"
FOLDER, BEST, CONFIG = "checkpoints", "best", "server_config.json"
"""In a run's folder."""


@dataclass
class Checkpoint:
    algorithm: str
    policy: PolicySpec
    step: int
    updates: int
    env_steps: int
    mean_return: float | None = None
    """Of the training episodes that ended last before it."""
    sha256: dict[str, str] = field(default_factory=dict)
    """Of each file."""
    is_prunable: bool = False
    is_greedy: bool = False
    """Whether the policy was trained without noise, and so has learnt none to sample."""
    path: Path = field(default_factory=Path)

    def save(self, folder: Path, files: dict[str, bytes]) -> None:
        """Write `folder/<step>/`, which appears whole or not at all."""
        self.path, draft = folder / str(self.step), folder / _DRAFT
        self.sha256 = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            for name, content in files.items():
                write_whole(draft / name, content)
            about = {k: v for k, v in vars(self).items() if k != "path"}
            write_json(draft / ABOUT, about | {_OWN_SUM: _sum_of(about)})
            _sync(draft)
            draft.rename(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _sync(folder)

    def read(self, name: str) -> bytes:
        try:
            content = (self.path / name).read_bytes()
        except OSError as error:
            raise _damaged(self.path / name, error) from error
        if self.sha256.get(name) not in (None, hashlib.sha256(content).hexdigest()):
            raise _damaged(self.path / name, "it is not what was saved")
        return content


def _sum_of(about: dict[str, object]) -> str:
    fields = {k: v for k, v in about.items() if k not in (_OWN_SUM, "format_version")}
    # Through JSON and back, so that saving and reading see the same types.
    plain = json.loads(json_encoder.encode(fields))
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems cannot.
        os.fsync(descriptor)
    os.close(descriptor)


def _damaged(file: Path, cause: object) -> PlugRLError:
    return PlugRLError(
        f"{file} is damaged: {cause}. Move its folder away to use the checkpoint before it"
    )


def prune(folder: Path, keep: int, link: Path) -> None:
    """Point `link` at the highest return, and delete all but that one and the latest `keep`."""
    found = []
    for path in steps_in(folder):
        with contextlib.suppress(PlugRLError):  # What cannot be read is not ours to delete.
            found.append(_read(path))
    found.sort(key=lambda checkpoint: checkpoint.step)
    scored = [x for x in reversed(found) if x.mean_return is not None]
    if best := max(scored, key=lambda x: x.mean_return or 0.0, default=None):
        with contextlib.suppress(OSError):  # Some file systems have no links.
            (draft := link.with_name(f".{link.name}")).unlink(missing_ok=True)
            draft.symlink_to(os.path.relpath(best.path.resolve(), link.parent.resolve()))
            if link.is_symlink() or not link.exists():
                draft.replace(link)
    for checkpoint in found[:-keep]:
        if checkpoint.is_prunable and checkpoint is not best:
            shutil.rmtree(checkpoint.path.rename(folder / _DRAFT))  # So that it goes at once.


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
    if (config := path / CONFIG).exists():
        folders.insert(0, path / str(read_json(config).get("checkpoints", FOLDER)))
    for folder in folders:
        if found := latest(folder):
            return found
    raise PlugRLError(f"{path} has no checkpoint")


def _read(path: Path) -> Checkpoint:
    try:
        checkpoint = msgspec.convert(about := read_json(path / ABOUT), Checkpoint)
    except (OSError, msgspec.ValidationError, ProtocolError) as error:
        raise _damaged(path / ABOUT, error) from error
    if about.get(_OWN_SUM) not in (None, _sum_of(about)):
        raise _damaged(path / ABOUT, "it is not what was saved")
    checkpoint.path = path
    return checkpoint

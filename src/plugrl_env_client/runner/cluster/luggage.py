"""What a worker takes to a node and sends back, in place of a shared file system."""

import functools
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_env_client.envs.gl_backend import EGL_DEVICE
from plugrl_env_client.recorder.writer import require_room
from plugrl_env_client.runner.cluster import sources
from plugrl_env_client.runner.reports import Recording, Report
from plugrl_env_client.runner.run import Job
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.processes import Awaited, Post
from plugrl_protocol.common.run_folder import RUNS, versions_of
from plugrl_protocol.errors import PlugRLError

_PIECE_BYTES = 2**20


class Luggage:
    """Packed once, so that a replacement runs the same code even if its files have been edited."""

    def __init__(self, job: Job) -> None:
        self._sources, self._cwd = sources.gather(job), Path.cwd()
        self._version = versions_of(["plugrl"]).get("plugrl")
        try:
            self._tls_ca = job.config.tls_ca.read_bytes() if job.config.tls_ca else None
        except OSError as error:
            raise PlugRLError(f"Cannot read --tls-ca {job.config.tls_ca}: {error}") from None

    def visit(
        self,
        target: Callable[..., None],
        open_job: Callable[[], Job],
        variables: dict[str, str],
        folder: Path,
        gpu: str,
        signals: Signals,
        post: Post,
    ) -> None:
        """Run `target` on a node, with `folder` to write in."""
        if (version := versions_of(["plugrl"]).get("plugrl")) != self._version:
            raise PlugRLError(
                f"{socket.gethostname()} has PlugRL {version}; install {self._version} there too"
            )
        os.chdir(self._cwd if os.access(self._cwd, os.X_OK) else folder)
        if gpu.isdigit():  # EGL cannot be given a UUID. Ray has set CUDA's variable itself.
            os.environ[EGL_DEVICE] = gpu
        sources.install(self._sources, folder / "sources")

        def post_with_files(message: Any) -> None:
            for recording in _recordings_in(message):
                for piece in _pieces(recording, folder):
                    post(piece)
            post(message)

        target(
            functools.partial(self._settle, open_job, folder), variables, signals, post_with_files
        )

    def _settle(self, open_job: Callable[[], Job], folder: Path) -> Job:
        job = open_job()
        if reason := job.family.missing():
            raise PlugRLError(f"On {socket.gethostname()}, {reason}")
        job.config.exp_name = str(folder)  # Being absolute, it stands for the run's whole path.
        if self._tls_ca is not None:
            job.config.tls_ca = folder / "ca.pem"
            job.config.tls_ca.write_bytes(self._tls_ca)
        return job


@dataclass
class Piece:
    file: Path
    """Within the run's folder."""
    content: bytes


def _recordings_in(message: Any) -> list[Recording]:
    report = message.message if isinstance(message, Awaited) else message
    return report.recordings if isinstance(report, Report) else []


def _pieces(recording: Recording, folder: Path) -> Iterator[Piece]:
    if (staged := recording.staged) is None:
        return
    recording.staged = staged.relative_to(folder)
    try:
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("rb") as file:
                yield Piece(name := path.relative_to(folder), file.read(_PIECE_BYTES))
                while content := file.read(_PIECE_BYTES):
                    yield Piece(name, content)
    except OSError as error:
        recording.staged, recording.problem = None, error.strerror or str(error)
    shutil.rmtree(staged, ignore_errors=True)


class Arrivals:
    """Stages one worker's recordings in the run's folder, as it would have done itself."""

    def __init__(self, exp_name: str) -> None:
        self._run = RUNS.resolve() / exp_name
        self._problems: dict[Path, str] = {}

    def add(self, piece: Piece) -> None:
        path = self._run / piece.file
        try:
            require_room(self._run)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(piece.content)
        except OSError as error:
            self._problems[piece.file] = error.strerror or str(error)

    def claim(self, message: Any) -> None:
        """Point the recordings of a report at the files that have come before it."""
        for recording in _recordings_in(message):
            if (name := recording.staged) is not None:
                recording.staged = self._run / name
                if broken := [file for file in self._problems if file.is_relative_to(name)]:
                    shutil.rmtree(recording.staged, ignore_errors=True)
                    recording.problem, *_ = [self._problems.pop(file) for file in broken]
                    recording.staged = None

"""`runs/<exp-name>/`, in which the client and the server each own some files."""

import contextlib
import fcntl
import importlib.metadata
import io
import logging
import logging.handlers
import platform
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from plugrl_protocol.common.console import Console, route_logs
from plugrl_protocol.common.json_files import read_json, write_json
from plugrl_protocol.errors import PlugRLError

RUNS = Path("runs")
_PACKAGES = ("plugrl", "numpy", "gymnasium", "websockets", "numba", "mujoco", "jax", "optax")
_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class OutputOptions:
    exp_name: str | None = None
    """Output goes to runs/<exp-name>/. Generated if not given."""
    resume: bool = False
    """Continue the run of that name."""
    overwrite: bool = False
    """Replace the results of that name."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is shown and logged."""

    def name_run(self, label: str) -> str:
        """Check the name, or make one up from `label`."""
        if self.resume and self.overwrite:
            raise PlugRLError("Choose one of --resume and --overwrite")
        if self.exp_name is None:
            if self.resume:
                raise PlugRLError("--resume needs the run's --exp-name")
            label = "".join(c if c.isalnum() else "-" for c in label)
            self.exp_name = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if self.exp_name in ("", ".", "..") or "/" in self.exp_name:
            raise PlugRLError(f"--exp-name must be one folder's name, not {self.exp_name!r}")
        return self.exp_name


class RunFolder:
    """One side's claim on a run's folder. Nothing in it changes before `record`.

    `results` lists what that side must neither mix with nor replace unasked.
    """

    def __init__(
        self, options: OutputOptions, side: str, label: str, results: Callable[[Path], list[Path]]
    ) -> None:
        self.path = RUNS / options.name_run(label)
        self._options, self._side = options, side
        self._results = results
        self._config_file = self.path / f"{side}_config.json"
        self._log_file = self.path / "logs" / f"{side}.log"
        self._early_lines = logging.handlers.MemoryHandler(capacity=1)
        self.has_results = False
        self._begun = False
        self.saved: dict[str, Any] | None = None
        """The config of the run that is being resumed."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        was_begun = self._log_file.parent.exists()
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that closing it has nothing left to write to a disk that may be full.
        raw = self._log_file.open("ab", buffering=0)
        with io.TextIOWrapper(raw, "utf-8", "replace", write_through=True) as self._log_stream:
            self._lock()
            route_logs(self._options.log_level, Console(), self._early_lines)
            try:
                self._check(was_begun)
                yield self
            except Exception as error:
                route_logs(self._options.log_level, self._early_lines)
                _log.error("%s", error, exc_info=not isinstance(error, PlugRLError))
                raise
            finally:
                route_logs(self._options.log_level, Console())
                self._early_lines.close()
                self._leave_no_trace()

    def _lock(self) -> None:
        # The children of a command that was just killed need a moment to save and go.
        for _ in range(30):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._log_stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.1)
        raise PlugRLError(f"{self.path} is in use by a running {self._side}")

    def _check(self, was_begun: bool) -> None:
        found = next(filter(_has_content, self._results(self.path)), None)
        self.has_results = found is not None
        if self._options.resume:
            if self._config_file.exists():
                self.saved = read_json(self._config_file)
            elif self.has_results or not was_begun:
                raise PlugRLError(f"Nothing to resume: {self._config_file} does not exist")
            else:
                _log.warning("%s ended before its first step, so it starts over", self.path)
        elif self.has_results and not self._options.overwrite:
            raise PlugRLError(
                f"The run already has results ({found}); "
                "pass --resume, --overwrite or another --exp-name"
            )

    def record(self, **facts: Any) -> None:
        """Write the config. The first time, also clear what is to be replaced and start the log."""
        if not self._begun:
            self._begin()
        header = {"command": sys.argv, "settings": self._options}
        versions = {"python": platform.python_version()} | versions_of(_PACKAGES)
        write_json(self._config_file, header | facts | {"versions": versions})

    def _begin(self) -> None:
        self._begun = True
        if not self._options.resume:
            self._log_stream.truncate(0)
            self._config_file.unlink(missing_ok=True)  # What a kill leaves must not be resumed.
            for path in self._results(self.path):
                is_folder = path.is_dir() and not path.is_symlink()
                shutil.rmtree(path) if is_folder else path.unlink(missing_ok=True)
        handler = logging.StreamHandler(self._log_stream)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._early_lines.setTarget(handler)
        self._early_lines.flush()

    def _leave_no_trace(self) -> None:
        if not self._begun and not _has_content(self._log_file):
            with contextlib.suppress(OSError):  # The other side may have files here.
                self._log_file.unlink()
                self._log_file.parent.rmdir()
                self.path.rmdir()


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions

"""Sends a run's settings and metrics to Weights & Biases, without the run depending on it."""

import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from plugrl_protocol.errors import PlugRLError, missing_extra, printable
from plugrl_protocol.messages import API_KEY_VARIABLE

_log = logging.getLogger(__name__)
_FAILED = "Weights & Biases failed, and the run goes on without it: %s"
_MOST_ROWS, _FINISH_S = 100_000, 30


@dataclass
class TrackConfig:
    """Weights & Biases."""

    enabled: bool = False
    """Send it the settings and the metrics. Needs the wandb extra."""
    project_name: str = "plugrl"
    """The project that the run goes into."""
    entity: str | None = None
    """The user or team that owns the project. By default the account's."""

    def __post_init__(self) -> None:
        if not self.enabled and (self.entity or self.project_name != TrackConfig.project_name):
            raise PlugRLError("--track.project-name and --track.entity need --track.enabled")
        if self.enabled and (reason := missing_extra("wandb", ["wandb"])):
            raise PlugRLError(f"--track.enabled needs the wandb extra: {reason}")


class Tracker:
    """wandb gets a process of its own, which can crash or be killed, and lacks our API key.

    In ours, its exit hook would wait for an upload for ever, and its login would read the terminal.
    """

    def __init__(self, config: TrackConfig, folder: Path, run_id: str | None) -> None:
        about = {"project": config.project_name, "entity": config.entity, "name": folder.name}
        about |= {"id": run_id, "dir": str(folder.resolve())}
        variables = {name: x for name, x in os.environ.items() if name != API_KEY_VARIABLE}
        self._rows: queue.Queue[bytes] = queue.Queue(_MOST_ROWS)
        self._is_given_up = False
        self._sender = subprocess.Popen(
            [sys.executable, "-m", "plugrl_server.wandb_sender", json.dumps(about)],
            env=variables | {"PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must leave it to send the last rows.
        )
        threading.Thread(target=self._feed, daemon=True).start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @staticmethod
    def start(config: TrackConfig, folder: Path, run_id: str | None) -> "Tracker | None":
        """With the `run_id` of an earlier run, it continues that one."""
        try:
            return Tracker(config, folder, run_id) if config.enabled else None
        except OSError as error:
            _log.warning(_FAILED, error)
            return None

    def write(self, line: bytes) -> None:
        if self._listener.is_alive() or not line:
            with contextlib.suppress(queue.Full):
                self._rows.put_nowait(line)

    def close(self) -> None:
        self.write(b"")
        self._listener.join(_FINISH_S)
        if self._listener.is_alive():
            self._is_given_up = True
            _log.warning(
                "Weights & Biases did not finish within %d s, and may lack rows", _FINISH_S
            )
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._sender.pid, signal.SIGKILL)

    def _feed(self) -> None:
        assert self._sender.stdin is not None
        with contextlib.suppress(OSError), self._sender.stdin as pipe:
            for line in iter(self._rows.get, b""):
                pipe.write(line)
                pipe.flush()

    def _listen(self) -> None:
        assert self._sender.stdout is not None
        has_failed = False
        with self._sender.stdout as pipe:
            for news in map(json.loads, pipe):
                if has_failed := "error" in news:
                    _log.warning(_FAILED, printable(news["error"]))
                else:
                    _log.info("Tracking in Weights & Biases: %s", news["url"])
        if (code := self._sender.wait()) and not (has_failed or self._is_given_up):
            _log.warning(_FAILED, f"its process ended with code {code}")

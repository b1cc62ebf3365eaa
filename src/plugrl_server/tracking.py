"""Sends a run's settings and metrics to Weights & Biases, from a thread that nothing waits for."""

import contextlib
import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_protocol.errors import PlugRLError, missing_extra

_log = logging.getLogger(__name__)
_MOST_ROWS, _FINISH_S = 100_000, 15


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
    def __init__(self, config: TrackConfig, folder: Path, run_id: str, settings: Any) -> None:
        self._rows: queue.Queue[dict[str, Any] | None] = queue.Queue(_MOST_ROWS)
        about = {"project": config.project_name, "entity": config.entity, "name": folder.name}
        about |= {"id": run_id, "dir": str(folder.resolve()), "config": settings}
        self._thread = threading.Thread(target=self._send, args=(about,), daemon=True)
        self._thread.start()

    def write(self, row: dict[str, Any] | None) -> None:
        if self._thread.is_alive():
            with contextlib.suppress(queue.Full):
                self._rows.put_nowait(row)

    def close(self) -> None:
        self.write(None)
        self._thread.join(_FINISH_S)
        if self._thread.is_alive():
            _log.warning(
                "Weights & Biases did not finish within %d s, and may lack rows", _FINISH_S
            )

    def _send(self, about: dict[str, Any]) -> None:
        try:
            import wandb

            settings = wandb.Settings(console="off", silent=True)
            run = wandb.init(**about, resume="allow", settings=settings)
            # Its own step may never go back, as ours does when a run resumes.
            run.define_metric("*", step_metric="step")
            _log.info("Tracking in Weights & Biases: %s", "offline" if run.offline else run.url)
            for row in iter(self._rows.get, None):
                run.log({key: value for key, value in row.items() if value is not None})
            run.finish()
        except (Exception, SystemExit) as error:
            _log.warning("Weights & Biases failed, and the run goes on without it: %s", error)

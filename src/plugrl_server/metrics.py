"""Where the server's numbers go: `metrics.jsonl`, TensorBoard and the terminal."""

import importlib.util
import logging
import math
import sys
import time
from pathlib import Path
from typing import Any

from plugrl_protocol.common.console import progress_bar, say
from plugrl_protocol.common.json_files import json_encoder, recover_rows, write_whole
from plugrl_protocol.common.row_file import RowFile
from plugrl_server.config import ServerConfig
from plugrl_server.tracking import Tracker

_log = logging.getLogger(__name__)
METRICS, TENSORBOARD = "metrics.jsonl", "tensorboard"
Row = dict[str, float | None]

_TABLE_LINES, _TABLE_EVERY_S = 20, 10
_COLUMNS = {
    "step": ("step", ",.0f"),
    "rollout/episodes": ("episodes", ",.0f"),
    "rollout/reward": ("return", ".1f"),
    "rollout/length": ("length", ".0f"),
    "losses/approx_kl": ("approx KL", ".4f"),
    "losses/explained_variance": ("expl. var", ".2f"),
    "time/env_steps_per_second": ("env steps/s", ",.0f"),
}


class Metrics:
    def __init__(
        self,
        folder: Path,
        options: ServerConfig[Any, Any],
        step: int,
        total: int | None,
        run_id: str,
    ) -> None:
        # Rows past the checkpoint that is being resumed describe updates that no longer count.
        if kept := list(recover_rows(folder / METRICS)):
            rows = [row for row in kept if row.get("step", 0) <= step]
            write_whole(folder / METRICS, json_encoder.encode_lines(rows))
        self._file = RowFile(folder / METRICS)
        has_tensorboard = importlib.util.find_spec("tensorboardX") is not None
        self._events = _EventFile(folder / TENSORBOARD, step) if has_tensorboard else None
        self._bar = progress_bar(total, "steps", options.show_progress_bar, step)
        self._table = _Table(total) if options.show_metric_table else None
        # Without training, the id stands for the weights, which many runs may share.
        tracked_id = run_id if options.algo.trains else None
        self._tracker = Tracker.start(options.track, folder, tracked_id)

    def write(self, row: Row) -> None:
        # A plugin's numbers may be NumPy's or JAX's.
        row = {key: x if isinstance(x, int | None) else float(x) for key, x in row.items()}
        self._file.append(line := json_encoder.encode(row) + b"\n")
        try:
            if self._events:
                self._events.write(row)
        except OSError as error:
            _log.warning("TensorBoard gets no more rows: %s", error)
            self._events = None
        if self._tracker:
            self._tracker.write(line)
        if (reward := row["rollout/reward"]) is not None:
            self._bar.set_postfix_str(f"return {reward:.5g}", refresh=False)
        self._bar.update(int(row["step"] or 0) - self._bar.n)
        if self._table:
            self._table.show(row)

    def close(self) -> None:
        self._bar.close()
        try:
            self._file.close()
            if self._events:
                self._events.close()
        finally:
            if self._tracker:
                self._tracker.close()


class _Table:
    """About twenty lines over a run of known length, and otherwise one every few seconds."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._keys: list[str] = []
        self._shown: float | None = None

    def show(self, row: Row) -> None:
        if self._total:
            part = (row["step"] or 0) * _TABLE_LINES // self._total
        else:
            part = time.monotonic() // _TABLE_EVERY_S
        if part == self._shown or row["rollout/reward"] is None:
            return
        if self._shown is None:
            self._keys = [key for key in _COLUMNS if key in row]
            say("".join(f"{_COLUMNS[key][0]:>13}" for key in self._keys))
        self._shown = part
        cells = ["-" if row.get(k) is None else format(row[k], _COLUMNS[k][1]) for k in self._keys]
        say("".join(f"{cell:>13}" for cell in cells))


class _EventFile:
    """One event for each row, written in place: `SummaryWriter` costs a thread and a queue."""

    def __init__(self, folder: Path, step: int) -> None:
        # Where PyTorch is installed, tensorboardX would spend over a second on importing it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        try:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event
        finally:
            if sys.modules["torch"] is None:
                del sys.modules["torch"]

        folder.mkdir(exist_ok=True)
        self._event = Event
        self._writer = EventsWriter(str(folder.resolve() / "events"), f".{step}")
        # TensorBoard drops what earlier files hold from this step on.
        self._add(step=step + 1, session_log={"status": "START"})

    def write(self, row: Row) -> None:
        known = {tag: x for tag, x in row.items() if x is not None and math.isfinite(x)}
        step = known.pop("step")
        values = [{"tag": tag, "simple_value": x} for tag, x in known.items()]
        self._add(step=step, summary={"value": values})

    def _add(self, **fields: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), **fields))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

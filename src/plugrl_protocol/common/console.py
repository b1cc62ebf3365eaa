"""Log lines and progress bars, kept from overwriting each other."""

import functools
import io
import logging
import os
import sys
import threading
from typing import Any, TextIO

from tqdm import tqdm

PACKAGES = ("plugrl", "plugrl_env_client", "plugrl_protocol", "plugrl_server")

# tqdm's own lock is a named semaphore, which is reported as leaked when a process is killed.
tqdm.set_lock(threading.RLock())

_always = logging.getLogger("plugrl_protocol.always")
_always.setLevel(logging.INFO)
say = _always.info
"""Show and log a line that users or their scripts wait for, whatever the log level."""
note = functools.partial(say, extra={"log_only": True})
"""The same for the log file alone."""


class Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show(f"{record.levelname.lower()}: {self.format(record)}", sys.stderr)
        elif not hasattr(record, "log_only"):
            show(record.getMessage(), sys.stdout)


class Throttle(logging.Filter):
    """Lets a burst of lines through, and then one a second, for lines that peers can cause."""

    def __init__(self, burst: int) -> None:
        self._burst, self._free_at, self._dropped = burst, 0.0, 0

    def filter(self, record: logging.LogRecord) -> bool:
        free_at = max(self._free_at, record.created - self._burst) + 1
        if free_at > record.created:
            self._dropped += 1
            return False
        if self._dropped:
            record.msg = f"{record.msg} ({self._dropped} such lines were left out)"
        self._free_at, self._dropped = free_at, 0
        return True


def route_logs(level: str, *handlers: logging.Handler) -> None:
    logging.raiseExceptions = False  # A full disk must not turn each line into a traceback.
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(level.upper())
        logger.handlers = list(handlers)
        logger.propagate = False


def progress_bar(total: int | None, unit: str, shown: bool = True, initial: int = 0) -> Any:
    is_live = sys.stderr.isatty()
    return tqdm(
        total=total,
        initial=initial,
        unit=f" {unit}",
        disable=not shown,
        file=sys.stderr if is_live else _Lines(),
        dynamic_ncols=is_live,
        miniters=0,
        mininterval=0.2 if is_live else 10,
        delay=0 if is_live else 1e-9,
    )


class _Lines(io.StringIO):
    """In a log file, each state of a bar is a line of its own."""

    def write(self, text: str) -> int:
        if line := text.strip():
            show(line, sys.stderr)
        return len(text)


def show(line: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        tqdm.write(line, stream)
        stream.flush()
    except BrokenPipeError:  # As after `| head`, which must not end a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    except OSError:  # Nor must a full disk.
        pass

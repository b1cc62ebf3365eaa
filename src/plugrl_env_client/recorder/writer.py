"""The thread that writes recordings, behind a queue of bounded size."""

import collections
import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plugrl_env_client.recorder.take import Take
from plugrl_protocol.common.command import Signals

_QUEUE_BYTES, _LEAST_JOB_BYTES = 2**25, 2**16
_RESERVE_BYTES = 2**26
_SIGNAL_GRACE_S = 3


class Writer:
    """A full queue makes stepping wait, so no frame is dropped. Only a signal ends that wait."""

    def __init__(self, disk: Path, signals: Signals) -> None:
        self.has_given_up = False
        self._disk, self._signals = disk, signals
        self._jobs: collections.deque[tuple[Take, Callable[..., None], Any, int]] = (
            collections.deque()
        )
        self._bytes = 0
        self._give_up_at: float | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="recorder", daemon=True).start()

    def submit(self, take: Take, job: Callable[..., None], *args: Any, size: int = 0) -> None:
        with self._changed:
            if self._wait_until(lambda: self._bytes < _QUEUE_BYTES):
                self._jobs.append((take, job, args, size := max(size, _LEAST_JOB_BYTES)))
                self._bytes += size
                self._changed.notify_all()

    def drain(self) -> None:
        with self._changed:
            self._wait_until(lambda: not self._bytes)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        while not (self.has_given_up or self._changed.wait_for(condition, 0.1)):
            self.check_signals()
        return not self.has_given_up

    def check_signals(self) -> None:
        if self._signals.received:
            self._give_up_at = self._give_up_at or time.monotonic() + _SIGNAL_GRACE_S
            self.has_given_up = time.monotonic() > self._give_up_at

    def _work(self) -> None:
        while not self.has_given_up:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs)
                take, job, args, size = self._jobs.popleft()
            try:
                if not take.is_lost:
                    if job != take.discard:
                        require_room(self._disk)
                    job(*args)
            except Exception as error:  # Whatever a recording runs into, the run goes on.
                take.problem = str(error) or repr(error)
                with contextlib.suppress(OSError):
                    take.discard()
            with self._changed:
                self._bytes -= size
                self._changed.notify_all()


def require_room(disk: Path) -> None:
    """The last of a disk is left to the rows of results."""
    total, _, free = shutil.disk_usage(disk)
    if free < min(_RESERVE_BYTES, total // 4):
        raise OSError("the disk is nearly full")

"""Child processes that report to their parent, and never outlive it."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from plugrl_protocol.common.command import Interrupted, Signals
from plugrl_protocol.errors import PlugRLError

Post = Callable[[Any], None]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Children:
    """Each child runs `target(*args, signals, post)`. The failure of one is the failure of all."""

    def __init__(self, signals: Signals, start_method: str = "spawn", grace_s: float = 10) -> None:
        self.context: Any = multiprocessing.get_context(start_method)
        self._signals, self._grace_s = signals, grace_s
        self._children: dict[Any, Any] = {}
        self._dismissed: set[Any] = set()
        self._failure: BaseException | None = None
        self._kill_at: float | None = None

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()

    def start(self, name: str, target: Callable[..., None], *args: Any) -> None:
        pipe, child_end = self.context.Pipe(duplex=False)
        child = self.context.Process(
            target=_run_child, args=(target, args, child_end, self._grace_s), name=name
        )
        # The child inherits this, so Ctrl-C reaches the parent alone, which ends things in order.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            child.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        child_end.close()
        self._children[pipe] = child

    def messages(self) -> Iterator[Any]:
        """What the children post, until all have ended. Then raises the first failure, if any."""
        while self._children:
            if self._signals.received:
                self._end_all(Interrupted(self._signals.received))
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                self._kill()
            ready: list[Any] = multiprocessing.connection.wait(list(self._children), 0.1)
            # A dead child's own children may hold its pipe open.
            for pipe, child in list(self._children.items()):
                if pipe not in ready and child.exitcode is not None and not pipe.poll():
                    self._bury(pipe)
            for pipe in ready:
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    self._bury(pipe)
                    continue
                if isinstance(message, PlugRLError):
                    self._end_all(message)
                else:
                    yield message
        if self._failure is not None:
            raise self._failure

    def dismiss(self, name: str) -> None:
        """Ask a child to end, which then is no failure."""
        for child in self._children.values():
            if child.name == name:
                self._dismissed.add(child)
                child.terminate()

    def _kill(self) -> None:
        for child in self._children.values():
            child.kill()

    def _bury(self, pipe: Any) -> None:
        child = self._children.pop(pipe)
        child.join()
        pipe.close()
        if (code := child.exitcode) and child not in self._dismissed:
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            self._end_all(PlugRLError(f"{child.name} (pid {child.pid}) {how}"))

    def _end_all(self, failure: BaseException) -> None:
        if self._failure is None:
            self._failure, self._kill_at = failure, time.monotonic() + self._grace_s
            for child in self._children.values():
                child.terminate()


def _run_child(
    target: Callable[..., None], args: tuple[Any, ...], pipe: Any, grace_s: float
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signals, lock = Signals(), threading.Lock()

    def post(message: Any) -> None:
        try:
            with lock:
                pipe.send(message)
        except BrokenPipeError:
            signals.received = signal.SIGTERM

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        signals.received = signal.SIGTERM
        time.sleep(grace_s)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    name = multiprocessing.current_process().name
    with signals.held([signal.SIGTERM]):
        try:
            target(*args, signals, post)
        except Interrupted as stop:
            sys.exit(128 + stop.signum)
        except (PlugRLError, OSError) as error:
            post(PlugRLError(str(error)))
        except Exception:
            post(PlugRLError(f"{name} failed:\n{traceback.format_exc().rstrip()}"))

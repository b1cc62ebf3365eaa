"""Child processes that report to their parent, and never outlive it."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import platform
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plugrl_protocol.common.command import Interrupted, Signals
from plugrl_protocol.errors import PlugRLError

Post = Callable[[Any], None]
_TICK_S = 0.1
_PR_SET_PDEATHSIG = 1
_MALLOC_LIMITS = {-1: 2**27, -3: 2**25}
"""M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at its highest."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def reuse_freed_memory() -> None:
    """glibc gives large blocks back at once, so each image message would fault in every page."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_LIMITS.items():
            ctypes.CDLL(None).mallopt(option, size)


@contextlib.contextmanager
def exported(variables: dict[str, str]) -> Iterator[None]:
    """For children to inherit. A program that has called `main` gets its own back afterwards."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@dataclass
class Awaited:
    """Posting this returns only once the parent has dealt with the message."""

    message: Any


@dataclass
class Crash:
    """A child's end that another try might not meet, unlike a `PlugRLError`."""

    name: str
    how: str
    traceback: str = ""
    hung: bool = False
    is_lost: bool = False
    """Its machine failed, which says nothing about the child."""

    def error(self, more: str = "") -> PlugRLError:
        return PlugRLError(f"{self.name} {self.how}{more}\n{self.traceback}".rstrip())


class _Done:
    """A child's last word, without which even an exit code of 0 is a crash."""


@dataclass
class _Child:
    process: Any
    patience_s: float | None
    silence_s: float = 0.0
    has_ended_well: bool = False
    crash: Crash | None = None


class Children:
    """Each child runs `target(*args, signals, post)`. The error of one ends all.

    They get `grace_s` to end once asked, and with `outlast` also once the parent has died.
    """

    def __init__(self, signals: Signals, grace_s: float, outlast: bool = False) -> None:
        self._signals, self._grace_s, self._outlast = signals, grace_s, outlast
        self._children: dict[Any, _Child] = {}
        self._failure: BaseException | None = None
        self._kill_at: float | None = None

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        for child in self._children.values():
            child.process.join()

    @property
    def is_ending(self) -> bool:
        return self._failure is not None

    def start(self, name: str, method: str, target: Callable[..., None], *args: Any) -> None:
        self.adopt(*launch(name, method, target, args, self._grace_s if self._outlast else 0))

    def adopt(self, pipe: Any, process: Any) -> None:
        self._children[pipe] = _Child(process, None)

    def expect(self, name: str, within_s: float) -> None:
        """From now on, a child that posts nothing for this long has hung, and is killed."""
        for child in self._named(name):
            child.patience_s = within_s

    def dismiss(self, name: str) -> None:
        """Ask a child to end, which then is no failure."""
        for child in self._named(name):
            if not child.has_ended_well:
                child.has_ended_well, child.patience_s = True, self._grace_s
                child.process.terminate()

    def end_all(self, failure: BaseException) -> None:
        if self._failure is None:
            self._failure, self._kill_at = failure, time.monotonic() + self._grace_s
            for child in self._children.values():
                child.process.terminate()

    def messages(self) -> Iterator[Any]:
        """What the children post, and their `Crash`es, until all have ended.

        Then raises the first failure, if any.
        """
        looked_at = time.monotonic()
        while self._children:
            ready: list[Any] = multiprocessing.connection.wait(list(self._children), _TICK_S)
            if self._signals.received:
                self.end_all(Interrupted(self._signals.received))
            before, looked_at = looked_at, time.monotonic()
            if self._kill_at is not None and looked_at > self._kill_at:
                self._kill()
            for pipe, child in list(self._children.items()):
                if pipe in ready:
                    yield from self._hear(pipe, child)
                # A dead child's own children may hold its pipe open.
                elif child.process.exitcode is not None and not pipe.poll():
                    yield from self._bury(pipe)
                else:  # Time for which the whole job was suspended is not the child's silence.
                    self._watch(child, min(looked_at - before, 10 * _TICK_S))
        if self._failure is not None:
            raise self._failure

    def _named(self, name: str) -> list[_Child]:
        return [child for child in self._children.values() if child.process.name == name]

    def _hear(self, pipe: Any, child: _Child) -> Iterator[Any]:
        try:
            message, child.silence_s = pipe.recv(), 0.0
        except (EOFError, OSError):
            yield from self._bury(pipe)
            return
        if isinstance(message, PlugRLError):
            self.end_all(message)
        elif isinstance(message, Crash):
            child.crash, child.patience_s = message, self._grace_s
        elif isinstance(message, _Done):
            child.has_ended_well, child.patience_s = True, self._grace_s
        elif isinstance(message, Awaited):
            yield message.message
            with contextlib.suppress(ConnectionError):
                pipe.send(None)
        else:
            yield message

    def _watch(self, child: _Child, seconds: float) -> None:
        child.silence_s += seconds
        if child.patience_s is not None and child.silence_s > child.patience_s:
            how = f"(pid {child.process.pid}) hung for {child.patience_s:g} s"
            child.crash = child.crash or Crash(child.process.name, how, hung=True)
            child.process.kill()

    def _kill(self) -> None:
        for child in self._children.values():
            child.process.kill()

    def _bury(self, pipe: Any) -> Iterator[Crash]:
        child = self._children.pop(pipe)
        process = child.process
        process.join(self._grace_s)  # Threads that it has left running can keep it from exiting.
        process.kill()
        process.join()
        pipe.close()
        if not child.has_ended_well and self._failure is None:
            code = process.exitcode
            names = {-signum: signum.name for signum in signal.Signals}
            how = f"was killed by {names.get(code, -code)}" if code < 0 else f"exited with {code}"
            yield child.crash or Crash(process.name, f"(pid {process.pid}) {how}")


def launch(
    name: str, method: str, target: Callable[..., None], args: tuple[Any, ...], orphan_s: float = 0
) -> tuple[Any, Any]:
    """Start a child. Returns the pipe to which it posts, and its process."""
    context: Any = multiprocessing.get_context(method)
    pipe, child_end = context.Pipe()
    process = context.Process(
        target=_run_child, args=(target, args, child_end, orphan_s), name=name
    )
    if method != "fork":  # Left to `start`, this would unblock the signals again.
        multiprocessing.resource_tracker.ensure_running()
    # The child inherits this, so Ctrl-C reaches the parent alone, which ends things in order.
    # A fork also has our handler of SIGTERM until it sets its own.
    blocked = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGINT, *[signal.SIGTERM] * (method == "fork")]
    )
    try:
        with _without_unguarded_script():
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    child_end.close()
    return pipe, process


@contextlib.contextmanager
def _without_unguarded_script() -> Iterator[None]:
    """A spawned child first imports the program's script, which unguarded would run it again."""
    main = sys.modules["__main__"]
    script = Path(getattr(main, "__file__", ""))
    if not (script.is_file() and b"__main__" in script.read_bytes()):
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _run_child(
    target: Callable[..., None], args: tuple[Any, ...], pipe: Any, orphan_s: float
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signals, lock = Signals(), threading.Lock()

    def post(message: Any) -> None:
        with contextlib.suppress(ConnectionError, EOFError), lock:
            pipe.send(message)
            if isinstance(message, Awaited):
                pipe.recv()

    _follow_parent(orphan_s)
    with signals.held([signal.SIGTERM]):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            target(*args, signals, post)
            post(_Done())
        except Interrupted as stop:
            sys.exit(128 + stop.signum)
        except PlugRLError as error:
            post(PlugRLError(str(error)))
        except (Exception, SystemExit) as error:
            name, how = multiprocessing.current_process().name, f"raised {error!r:.200}"
            post(Crash(name, how, traceback.format_exc()))


def _follow_parent(orphan_s: float) -> None:
    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(orphan_s)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    if not orphan_s and sys.platform == "linux":  # A hung simulator may never let a thread run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

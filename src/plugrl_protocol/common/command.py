"""What every command shares: reading flags, and ending on an error or a signal."""

import contextlib
import io
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from plugrl_protocol.errors import PlugRLError

HELP = ("-h", "--help")
_PATIENCE_S = 1.0


class UsageError(PlugRLError):
    """The command line is wrong."""


def parse(schema: Any, args: Sequence[str], prog: str, **options: Any) -> Any:
    """Read flags into a dataclass, turning tyro's boxed complaints into one line."""
    import tyro  # Slow enough for a Ctrl-C to land in it, which `exit_with` must then catch.

    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(schema, args=list(args), prog=prog, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m|╭.*╮|[│╰╯]", " ", complaint.getvalue())
        parts = [" ".join(part.split()) for part in re.split("─+|-{10,}", text)]
        raise UsageError(". ".join(filter(None, parts))) from None


def specialized(generic: Any, *configs: object) -> Any:
    """A generic dataclass with the types of `configs`, whose fields then become flags."""
    return generic[
        tuple(config if isinstance(config, type) else type(config) for config in configs)
    ]


def exit_with(command: Callable[[Sequence[str]], None], args: Sequence[str] | None) -> NoReturn:
    """Run a command as the program."""
    on_sigterm = signal.signal(signal.SIGTERM, _interrupt)
    try:
        command(sys.argv[1:] if args is None else args)
    except (PlugRLError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Interrupted as stop:
        sys.exit(128 + stop.signum)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        if args is None:  # Python is about to exit, where a Ctrl-C would print a traceback.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(0)


class Interrupted(BaseException):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def _interrupt(signum: int, frame: FrameType | None) -> None:
    raise Interrupted(signum)


class Signals:
    """Holds SIGINT and SIGTERM back until `check`, so that no result is left half written."""

    def __init__(self) -> None:
        self.received = 0
        self._is_impatient = False

    def check(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    @contextlib.contextmanager
    def held(self, signums: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator["Signals"]:
        before = {signum: signal.signal(signum, self._note) for signum in signums}
        try:
            yield self
        finally:
            for signum, handler in before.items():
                signal.signal(signum, handler)

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        """Around work that may be long, and can be given up: a signal soon breaks into it."""
        self.check()
        complain = sys.unraisablehook

        def break_in_again(swallowed: Any) -> None:
            """Python drops what is raised in a finalizer, or in JAX's hook for the collector."""
            if isinstance(swallowed.exc_value, Interrupted):
                signal.setitimer(signal.ITIMER_REAL, _PATIENCE_S / 100)
            else:
                complain(swallowed)

        self._is_impatient, sys.unraisablehook = True, break_in_again
        try:
            yield
        except Exception:  # Such as the ImportError that a library makes of being broken into.
            self.check()
            raise
        finally:
            self._is_impatient, sys.unraisablehook = False, complain
            if self.received:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def _note(self, signum: int, frame: FrameType | None) -> None:
        if self.received and signum == signal.SIGINT:
            raise Interrupted(signum)  # A second Ctrl-C does not wait.
        self.received = signum
        if self._is_impatient:
            signal.signal(signal.SIGALRM, lambda *_: self.check() if self._is_impatient else None)
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_S)

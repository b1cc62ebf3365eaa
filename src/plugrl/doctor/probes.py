"""Runs the checks side by side, each in a process that may crash or hang without harm."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from plugrl.doctor.findings import Finding, quoted
from plugrl_protocol.common.command import Signals
from plugrl_protocol.errors import PlugRLError

# Without the working directory on its path, where the user's files could shadow a package.
_CHILD = (
    "import sys; sys.path = list(filter(None, sys.path)); "
    "from plugrl.doctor.probes import run_in_child; run_in_child()"
)


@dataclass(frozen=True)
class Probe:
    name: str
    check: str
    """`MODULE:FUNCTION` in this package. The function yields findings."""
    limit_s: float
    args: tuple[Any, ...] = ()


def run_probes(probes: list[Probe], signals: Signals) -> list[Finding]:
    with contextlib.ExitStack() as stack:
        children = [_Child(probe, stack) for probe in probes]
        return [finding for child in children for finding in child.findings(signals)]


class _Child:
    def __init__(self, probe: Probe, stack: contextlib.ExitStack) -> None:
        self._probe, self._deadline = probe, time.monotonic() + probe.limit_s
        self._out = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._err = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # A session of its own keeps Ctrl-C from it, and lets one signal end all that it starts.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _CHILD, probe.name, probe.check, json.dumps(probe.args)],
            stdin=subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        stack.callback(self._end)

    def findings(self, signals: Signals) -> list[Finding]:
        while (code := self._process.poll()) is None and time.monotonic() < self._deadline:
            signals.check()
            time.sleep(0.01)
        signals.check()
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(_last_line(self._out), type=list[Finding])
        if code is None:
            how = f"hung for {self._probe.limit_s:g} s; on a slow machine, raise --timeout"
        else:
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            if last_words := quoted(_last_line(self._err)):
                how += f": {last_words}"
        return [Finding(self._probe.name, "fault", f"The check {how}")]

    def _end(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in a driver, it cannot die.
            self._process.wait(1)


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]


def run_in_child() -> None:
    name, check, args = sys.argv[1:]
    # Whatever the check itself prints goes to stderr.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_follow_parent, daemon=True).start()
    findings: list[Finding] = []
    try:
        for finding in pkgutil.resolve_name(f"plugrl.doctor.{check}")(*json.loads(args)):
            findings.append(finding)
    except Exception as error:
        kind = "" if isinstance(error, PlugRLError) else f"{type(error).__name__}: "
        findings.append(Finding(name, "fault", quoted(f"{kind}{error}")))
    with out:
        out.write(b"\n" + msgspec.json.encode(findings))
    os._exit(0)  # Unloading a driver is slow, and can hang too.


def _follow_parent() -> None:
    """The parent holds stdin open for as long as it lives."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)

"""A real Ray cluster. Ray contacts outside addresses, so it only ever gets a network of its own."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import BIN, Shell

HEAD, SECOND = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
_IS_ROOT = os.geteuid() == 0


class Island(contextlib.AbstractContextManager):
    """A network namespace with only loopback. Its nodes cannot see what is in `hidden`."""

    def __init__(self):
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            pytest.skip("no network namespace can be made")
        # The mount only tries out what the nodes will need.
        script = "ip link set lo up && mount -t tmpfs none /tmp && echo up && exec cat"
        unshare = ["unshare", "--net", "--mount", *["--map-root-user"] * (not _IS_ROOT)]
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not self._holder.stdout.readline():
            self._holder.communicate()
            pytest.skip("no network namespace can be made")
        self._enter = f"{shutil.which('nsenter')} --target {self._holder.pid} --net"
        self._enter += " --user --preserve-credentials" * (not _IS_ROOT)
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, for its sockets.
        self.hidden, self.scratch = self.folder / "client", self.folder / "scratch"
        for name in "client", "scratch", "home/.ray":
            (self.folder / name).mkdir(0o700, parents=True)
        (token := self.folder / "home/.ray/auth_token").touch(0o600)
        token.write_text(secrets.token_hex())
        self.variables = {
            "HOME": str(self.folder / "home"),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": "",
        }
        self._nodes = Shell(self.folder)

    def __exit__(self, *_):
        for node in self._nodes._started:
            kill(node)
        self._nodes.close()
        self._holder.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def shell(self):
        return _IslandShell(Path(tempfile.mkdtemp(dir=self.hidden)), self._enter, self.variables)

    def node(self, address, flags):
        start = f"{BIN / 'ray'} start --block --disable-usage-stats --node-ip-address {address}"
        start += f" --object-store-memory {10**8} {flags}"
        script = shlex.quote(f"mount -t tmpfs none {self.hidden} && exec {start}")
        variables = self.variables | {"TMPDIR": str(self.scratch), "PYTHONUNBUFFERED": "1"}
        variables["RAY_health_check_period_ms"] = "500"  # To give a dead node up sooner.
        node = self._nodes.start(f"{self._enter} unshare --mount sh -c {script}", **variables)
        node.expect("Ray runtime started")
        return node

    def head(self, flags):
        return self.node(HEAD, f"--head --port 6379 --include-dashboard=false {flags}")

    def second(self, flags):
        ports = "--min-worker-port 20000 --max-worker-port 29999"
        return self.node(SECOND, f"--address {ADDRESS} {ports} {flags}")


class _IslandShell(Shell):
    def __init__(self, folder, enter, variables):
        super().__init__(folder)
        self._enter, self._variables = enter, variables

    def start(self, line, **env):
        return super().start(f"{self._enter} {BIN}/{line}", **self._variables | env)


def processes_of(command):
    """The live ones in the session that it leads. Ray gives its workers groups of their own."""
    listing = subprocess.run(["ps", "-Ao", "pid=,sid=,stat="], capture_output=True, text=True)
    rows = (line.split() for line in listing.stdout.splitlines())
    return {
        int(pid) for pid, sid, state in rows if int(sid) == command.popen.pid and state[0] != "Z"
    }


def kill(node):
    """All at once, as a power cut would."""
    pids = processes_of(node)
    for signum in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)

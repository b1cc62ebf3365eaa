"""Runs the installed commands."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
# Some machines pin OpenBLAS to an old kernel or forbid bytecode, which would hold the peers back.
_HANDICAPS = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith(_HANDICAPS)}


def run(command, folder):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


@dataclass
class Client:
    folder: str
    port: str

    def command(self, args):
        where = f"--server-port {self.port} --exp-name bench --overwrite"
        return [BIN / "plugrl-run-env-client", *f"{args} {where}".split()]

    def summary(self):
        return json.loads(Path(self.folder, "runs/bench/summary.json").read_text())

    def speed(self, args):
        run(self.command(args), self.folder)
        return self.summary()["steps_per_second"]


@contextlib.contextmanager
def serving(policy):
    """Starts a server with a fresh policy, and gives a client for it."""
    command = [BIN / "plugrl-run-server", policy, "eval", "--port", "0", "--no-show-metric-table"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **output) as server,
    ):
        try:
            lines = (re.search(r"listening on \S+:(\d+)", line) for line in server.stdout)
            yield Client(folder, next(filter(None, lines))[1])
        finally:
            server.terminate()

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

import numpy as np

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


def row_seconds(run, after):
    """The env steps and the seconds between the rows of a server's metrics, from step `after`."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    rows = [row for row in rows if row["step"] >= after]
    steps = np.diff([row["env_steps"] for row in rows])
    return steps, steps / [row["time/env_steps_per_second"] for row in rows[1:]]


def steady_speed(run, after=0):
    steps, seconds = row_seconds(run, after)
    return steps.sum() / seconds.sum()


@dataclass
class Client:
    folder: str
    port: str

    def command(self, args):
        where = f"--server-port {self.port} --exp-name bench --overwrite"
        return [BIN / "plugrl-run-env-client", *f"{args} {where}".split()]

    def path(self, name):
        return Path(self.folder, name)

    def summary(self):
        return json.loads(self.path("runs/bench/summary.json").read_text())

    def speed(self, args):
        run(self.command(args), self.folder)
        return self.summary()["steps_per_second"]


@contextlib.contextmanager
def serving(policy, *flags):
    """Starts a server with a fresh policy, and gives a client for it."""
    command = [BIN / "plugrl-run-server", policy, "eval", "--port", "0", "--no-show-metric-table"]
    command += flags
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

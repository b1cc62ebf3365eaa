"""Runs the installed commands."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
# Some machines pin OpenBLAS to an old kernel, which would hold the peers' NumPy back.
ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith("OPENBLAS_")}


def run(command, folder):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout

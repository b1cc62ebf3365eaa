"""Watches a command's memory."""

import contextlib
import subprocess
import time

import numpy as np
import psutil
from commands import ENVIRONMENT

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def watch(command, folder):
    """Its processes' peak MiB in each quarter, without ffmpeg's. Shared pages count once."""
    sizes = []
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **QUIET) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                each = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                ours = (x for x in each if not x.name().startswith("ffmpeg"))
                sizes.append(sum(x.memory_full_info().pss for x in ours) / 2**20)
            time.sleep(0.25)
    assert process.returncode == 0
    return ", ".join(f"{part.max():.0f}" for part in np.array_split(np.array(sizes), 4))

"""Chunks of 5 through PlugRL's real commands, beside the bare simulator with its cameras on.

    uv run --extra robomimic python benchmarks/chunks.py robomimic
    uv run --extra libero --group libero-test-assets python benchmarks/chunks.py libero

Each side plays one episode of random actions in one env, and they take turns.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

# The bare simulators are those that the tests compare frames with.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from libero_assets import libero_assets
from robosuite_reference import (
    CHUNK,
    in_fresh_process,
    random_actions,
    start_libero,
    start_robosuite,
)
from support import Shell

from plugrl_env_client.envs.robosuite.libero_files import suite_tasks

TARGET = 3


def robomimic():
    """The case's name, the client's arguments, and how to start the bare simulator."""
    return "can-img", "robomimic-v1 --env.name can-img", start_robosuite, ("PickPlaceCan", 0)


def libero():
    flags = f"libero-v1 --env.task-id 0 --env.assets-dir {libero_assets()}"
    return "libero_spatial", flags, start_libero, (suite_tasks("libero_spatial")[0], 0, 0)


def bare(start, args, steps):
    env, _ = start(*args)
    with contextlib.closing(env):
        first, *actions = random_actions(steps + 1).astype(float)
        env.step(first)  # Loads Numba's kernels.
        began = time.perf_counter()
        for action in actions:
            env.step(action)
        return steps / (time.perf_counter() - began)


def plugrl(shell, port, flags, steps):
    """The client's own `steps_per_second`, with all its checks and records on."""
    shell.client(port, f"{flags} --env.max-episode-steps {steps} --exp-name a --overwrite").wait()
    return shell.json("a/summary.json")["steps_per_second"]


def main():
    cases = {"robomimic": robomimic, "libero": libero}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=cases)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    name, flags, start, args = cases[options.family]()
    theirs, ours = [], []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Shell(Path(folder))) as shell:
        port = shell.server(f"dummy-policy dummy --policy.action-horizon {CHUNK}").port
        for _ in range(options.repeats):
            theirs.append(in_fresh_process(bare, start, args, options.steps))
            ours.append(plugrl(shell, port, flags, options.steps))
    cells = [f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in (ours, theirs)]
    ratio = statistics.median(ours) / statistics.median(theirs)
    verdict = f"{TARGET}x, {'met' if ratio >= TARGET else 'missed'}"
    print(f"Env steps a second: median of {options.repeats} (least to most)\n")
    print("| Case | PlugRL | Cameras on | Ratio | Target |\n|---|---|---|---|---|")
    print(f"| {name} | {' | '.join(cells)} | {ratio:.2f}x | {verdict} |")


if __name__ == "__main__":
    main()

"""Trains with default settings, and scores each final checkpoint on 100 fresh episodes.

    uv run --extra classic --extra mujoco --extra server python benchmarks/learning.py

Flags that this script does not know go to `plugrl train`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import BIN, run

TASKS = {
    "CartPole-v1": ("classic-v1", 475),
    "Acrobot-v1": ("classic-v1", -90),
    "Pendulum-v1": ("classic-v1", -200),
    "MountainCar-v0": ("classic-v1", None),
    "MountainCarContinuous-v0": ("classic-v1", None),
    "HalfCheetah-v5": ("mujoco-v1", 3000),
    "Hopper-v5": ("mujoco-v1", 2400),
    "Walker2d-v5": ("mujoco-v1", 3200),
    "Swimmer-v5": ("mujoco-v1", None),
    "Ant-v5": ("mujoco-v1", None),
    "Humanoid-v5": ("mujoco-v1", None),
}


def score(task, seed, flags):
    """The mean return with sampled actions, the steps trained, and the seconds that took."""
    with tempfile.TemporaryDirectory() as folder:
        train = [BIN / "plugrl", "train", TASKS[task][0], "--env.name", task, "--seed", seed]
        began = time.perf_counter()
        run([*train, "--exp-name", "train", *flags], folder)
        seconds = time.perf_counter() - began
        run(
            [BIN / "plugrl", "eval", "runs/train", "--exp-name", "eval", "--seed", 10_000 + seed],
            folder,
        )
        steps = max(
            int(path.name) for path in Path(folder, "runs/train/checkpoints").glob("[0-9]*")
        )
        summary = json.loads(Path(folder, "runs/eval/summary.json").read_text())
    return summary["mean_return"], steps, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    with_targets = [task for task, (_, target) in TASKS.items() if target is not None]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=with_targets)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args, flags = parser.parse_known_args()
    print(
        "| Task | Steps | Seconds | Return by seed | Median | Target |\n|---|---|---|---|---|---|"
    )
    missed = False
    for task in args.tasks:
        returns, steps, seconds = zip(
            *(score(task, seed, flags) for seed in args.seeds), strict=True
        )
        median, target = statistics.median(returns), TASKS[task][1]
        missed |= target is not None and median < target
        each = ", ".join(f"{value:.1f}" for value in returns)
        cells = task, f"{steps[0]:,}", f"{statistics.median(seconds):.1f}", each, f"{median:.1f}"
        print(f"| {' | '.join(cells)} | {target or ''} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()

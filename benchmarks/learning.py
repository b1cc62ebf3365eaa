"""Trains with default settings, and scores each final checkpoint on 100 fresh episodes.

    uv run --extra all python benchmarks/learning.py --plot docs/images/learning.png

A case is named algorithm/task, and `--cases` takes patterns such as 'sac/*'. Flags that this script
does not know go to `plugrl train`.
"""

import argparse
import fnmatch
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import BIN, run

CHUNKS = "--policy.action-horizon 4 --algo.global-steps 250000"
# The defaults' env steps in an update and in the horizon, as these flags count chunks.
PER_CHUNK = "--algo.buffer-size 2048 --algo.batch-size 256 --algo.gamma 0.96 --algo.gae-lambda 0.85"
CASES = {
    "ppo/CartPole-v1": (475, ""),
    "ppo/Acrobot-v1": (-90, ""),
    "ppo/Pendulum-v1": (-200, ""),
    "ppo/MountainCar-v0": (None, ""),
    "ppo/MountainCarContinuous-v0": (None, ""),
    "ppo/HalfCheetah-v5": (3000, ""),
    "ppo/Hopper-v5": (2400, ""),
    "ppo/Walker2d-v5": (3200, ""),
    "ppo/boids-v1": (200, ""),
    "sac/Pendulum-v1": (-200, ""),
    "sac/HalfCheetah-v5": (4000, ""),
    "fpo/HalfCheetah-v5": (2500, ""),
    "fpo/HalfCheetah-v5/half": (None, "--algo.global-steps 500000"),
    "fpo/HalfCheetah-v5/chunks": (None, f"{CHUNKS} {PER_CHUNK}"),
    "dppo/Hopper-v5": (900, ""),
    "dppo/Hopper-v5/chunks": (None, CHUNKS),
    "openes/CartPole-v1": (475, ""),
    "ars/Swimmer-v5": (300, ""),
    "ars/Hopper-v5": (2500, ""),
    "cma-es/Acrobot-v1": (-100, ""),
    "erl/Pendulum-v1": (-200, ""),
    "erl/MountainCarContinuous-v0": (90, ""),
}
"""The return to reach, if there is one, and flags beyond the defaults."""


def command_of(case):
    algorithm, task = case.split("/")[:2]
    family = "mujoco-v1" if task.endswith("-v5") else "classic-v1"
    env = f"{task} {algorithm}" if task == "boids-v1" else f"{family} {algorithm} --env.name {task}"
    return f"{env} {CASES[case][1]}".split()


def measure(case, seed, flags):
    with tempfile.TemporaryDirectory() as folder:
        train = [BIN / "plugrl", "train", *command_of(case), "--seed", seed, "--exp-name", "train"]
        began = time.perf_counter()
        run([*train, *flags], folder)
        seconds = time.perf_counter() - began
        score = [BIN / "plugrl", "eval", "runs/train", "--exp-name", "eval"]
        run([*score, "--seed", 10_000 + seed], folder)
        lines = Path(folder, "runs/train/metrics.jsonl").read_text().splitlines()
        summary = json.loads(Path(folder, "runs/eval/summary.json").read_text())
    rows = list(map(json.loads, lines))
    curve = [(x["env_steps"], x["rollout/reward"]) for x in rows if x["rollout/reward"] is not None]
    found = {"return": summary["mean_return"], "steps": rows[-1]["env_steps"]}
    return found | {"seconds": seconds, "curve": curve}


def result_of(case, seed, flags, folder):
    file = folder / f"{case.replace('/', ' ')} {seed}.json"
    if not file.exists():
        file.write_text(json.dumps(measure(case, seed, flags)))
    return json.loads(file.read_text())


def plot(results, file):
    import matplotlib.pyplot as plt
    from matplotlib.ticker import EngFormatter

    shown = {case: runs for case, runs in results.items() if CASES[case][0] is not None}
    rows = -(-len(shown) // 4)
    figure, panels = plt.subplots(rows, 4, figsize=(12, 2.2 * rows), layout="constrained")
    for panel in panels.flat[len(shown) :]:
        panel.remove()
    for panel, (case, runs) in zip(panels.flat, shown.items(), strict=False):
        for each in runs:
            parts = np.array_split(np.array(each["curve"]), min(len(each["curve"]), 40))
            panel.plot(*np.transpose([part.mean(0) for part in parts]), linewidth=1)
        panel.axhline(CASES[case][0], color="grey", linestyle=":")
        panel.set_title(case.replace("/", ", "), fontsize=10)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("Env steps")
    figure.supylabel("Return while training, by seed. The aim is dotted")
    figure.savefig(file, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", nargs="+", default=["*"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[7, 8, 9])
    parser.add_argument("--results", type=Path, help="keep results here, and use those it has")
    parser.add_argument("--plot", type=Path, help="draw the learning curves into this file")
    args, flags = parser.parse_known_args()
    print("| Case | Env steps | Least seconds | Return by seed | Median | Aim |")
    print("|---|---|---|---|---|---|")
    results, missed = {}, False
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.results or Path(scratch)).mkdir(exist_ok=True)
        for case in (case for x in args.cases for case in fnmatch.filter(CASES, x) or [x]):
            if case not in CASES:
                parser.error(f"{case} is none of {', '.join(CASES)}")
            runs = results[case] = [result_of(case, seed, flags, folder) for seed in args.seeds]
            median, target = statistics.median(x["return"] for x in runs), CASES[case][0]
            missed |= target is not None and median < target
            steps, seconds = max(x["steps"] for x in runs), min(x["seconds"] for x in runs)
            each = ", ".join(f"{x['return']:.1f}" for x in runs)
            cells = case, f"{steps:,}", f"{seconds:.0f}", each, f"{median:.1f}"
            print(f"| {' | '.join(cells)} | {target or ''} |", flush=True)
    if args.plot:
        plot(results, args.plot)
    sys.exit(missed)


if __name__ == "__main__":
    main()

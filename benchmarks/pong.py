"""Trains PPO on Pong from pixels, and scores it. It wants a GPU and about six cores.

    uv run --extra atari --extra cuda python benchmarks/pong.py

Flags go to `plugrl train`.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import BIN, run

TRAIN = "train atari-v1 --env.name PongNoFrameskip-v4 --seed 1 --exp-name train"
SETTINGS = "--num-procs 4 --runner.groups 1 --algo.global-steps 3000000 --algo.buffer-size 4096"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        said = run([BIN / "plugrl", *f"{TRAIN} {SETTINGS}".split(), *sys.argv[1:]], folder)
        seconds = time.perf_counter() - began
        lines = Path(folder, "runs/train/metrics.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines))
        speed = statistics.median(row["time/env_steps_per_second"] for row in rows)
        updating = sum(row["time/update_s"] for row in rows)
        print(next(line for line in said.splitlines() if "runs on" in line))
        print(f"{rows[-1]['env_steps']:,} steps in {seconds:.0f} s, {updating:.0f} s in updates")
        print(f"{speed:,.0f} steps a second in the median update", flush=True)
        run([BIN / "plugrl", "eval", "runs/train", "--exp-name", "eval", "--seed", 10_001], folder)
        summary = json.loads(Path(folder, "runs/eval/summary.json").read_text())
        print(f"Score over {summary['episodes']} games: {summary['mean_return']:.1f}")

"""Clones a half-trained PPO teacher into a flow and a diffusion policy, and improves each.

    uv run --extra classic --extra server python benchmarks/cloning.py

Each figure is `plugrl eval` on the same 100 Pendulum episodes, with sampled actions. They are not
those that were recorded for cloning.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from commands import BIN, run

FAMILY, TASK = "classic-v1", "--env.name Pendulum-v1"
TEACHER_STEPS, CLONING_STEPS, FINETUNING_STEPS = 57_344, 5000, 400_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed, began = parser.parse_args().seed, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:

        def plugrl(line, name, seed=seed):
            run([BIN / "plugrl", *line.split(), "--exp-name", name, "--seed", seed], folder)

        def score(line, name):
            plugrl(line, name)
            plugrl(f"eval runs/{name}", f"{name}-score", 10_000 + seed)
            summary = Path(folder, "runs", f"{name}-score", "summary.json")
            return json.loads(summary.read_text())["mean_return"]

        half = f"--algo.global-steps {TEACHER_STEPS} --algo.no-anneal-lr"
        teacher = score(f"train {FAMILY} ppo {TASK} {half}", "teacher")
        plugrl("eval runs/teacher --recorder.record-trajectory", "demos", 20_000 + seed)
        print("| Policy | Teacher | Clone | Fine-tuned |\n|---|---|---|---|")
        missed = False
        for algorithm in "fpo", "dppo":
            policy = f"{algorithm}-policy"
            clone = score(f"clone {policy} runs/demos --algo.global-steps {CLONING_STEPS}", policy)
            start = f"--algo.policy-checkpoint-path runs/{policy}"
            budget = f"--algo.global-steps {FINETUNING_STEPS}"
            tuned = score(f"train {FAMILY} {algorithm} finetune {TASK} {start} {budget}", algorithm)
            print(f"| {policy} | {teacher:.0f} | {clone:.0f} | {tuned:.0f} |", flush=True)
            missed |= tuned <= max(teacher, clone)
    print(f"\n{time.perf_counter() - began:.0f} s in all")
    sys.exit(missed)


if __name__ == "__main__":
    main()

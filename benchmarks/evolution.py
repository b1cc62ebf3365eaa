"""Env steps a second of `openes`, without and with updates, beside evaluation of what it saved.

    uv run python benchmarks/evolution.py
    uv run python benchmarks/evolution.py --tasks CartPole-v1 Hopper-v5

Both sides get the same envs, processes and groups, and take turns. The first command has tasks
whose episodes are all as long. In the second they vary, and a generation waits for its longest.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from commands import row_seconds

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import Shell

TARGET = 0.8
_CLASSIC = "classic-v1 --num-envs 128"
_MUJOCO = "mujoco-v1 --num-envs 64 --num-procs 2 --runner.groups 1"
# The envs as `plugrl train` lays them out, the policy, and the steps of a run.
CASES = {
    "Pendulum-v1": (_CLASSIC, "gaussian-policy", 4_000_000),
    "HalfCheetah-v5": (_MUJOCO, "gaussian-policy", 256_000),
    "CartPole-v1": (_CLASSIC, "categorical-policy", 3_000_000),
    "Hopper-v5": (_MUJOCO, "gaussian-policy", 100_000),
}


def speed(shell, name, server, client):
    """By the server's metrics, less the first row, in which it starts and compiles."""
    process = shell.server(f"{server} --exp-name {name} --overwrite")
    shell.client(process.port, f"{client} --exp-name client --overwrite").wait()
    process.wait()
    steps, seconds = map(sum, row_seconds(shell.path(name), after=0))
    updating = sum(row.get("time/update_s", 0) for row in shell.rows(f"{name}/metrics.jsonl")[1:])
    return steps / (seconds - updating), steps / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=CASES, default=list(CASES)[:2])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--population-size", type=int, default=128)
    options = parser.parse_args()
    print(f"Env steps a second: median of {options.repeats} (least to most)\n")
    print(
        "| Task | Collecting | With updates | Evaluation | Ratios | Target |\n" + "|---" * 6 + "|"
    )
    for task in options.tasks:
        envs, policy, steps = CASES[task]
        envs, length = f"{envs} --env.name {task}", f"--algo.global-steps {steps}"
        evolve = f"{policy} openes {length} --algo.population-size {options.population_size}"
        score = f"{policy} eval {length} --algo.policy-checkpoint-path runs/evolved"
        ours, plain = [], []
        with tempfile.TemporaryDirectory() as path, contextlib.closing(Shell(Path(path))) as shell:
            for _ in range(options.repeats):
                ours.append(speed(shell, "evolved", evolve, envs))
                plain.append(speed(shell, "scored", score, f"{envs} --num-episodes {steps}")[0])
        sides = *zip(*ours, strict=True), plain
        cells = [f"{statistics.median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in sides]
        ratio, whole = (statistics.median(x) / statistics.median(plain) for x in sides[:2])
        verdict = f"{TARGET}x, {'met' if ratio >= TARGET else 'missed'}"
        print(
            f"| {task} | {' | '.join(cells)} | {ratio:.2f}x, {whole:.2f}x | {verdict} |", flush=True
        )


if __name__ == "__main__":
    main()

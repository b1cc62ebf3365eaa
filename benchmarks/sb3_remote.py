"""Stable-Baselines3's PPO on 64 HalfCheetahs, through PlugRL's VecEnv and through its own.

    uv run --extra mujoco --extra sb3 python benchmarks/sb3_remote.py

Each side's settings are tried first, and then the best of each take turns. The updates cost both
the same, so the ratio falls with a smaller --batch-size or more --epochs.
"""

import argparse
import statistics
import sys
from dataclasses import replace

from sb3_peers import Training

from plugrl_protocol.common.processes import usable_cores

CORES, TARGET = usable_cores(), 1.5
TASK, ENVS, ROUND = "HalfCheetah-v5", 64, 8192
CLIENT = f"mujoco-v1 --env.name {TASK} --num-procs {CORES} --runner.groups 1"


def fastest(job, vec_envs):
    """Threads act on the updates and the VecEnv on the rest, so they are chosen one at a time."""
    speeds = {}

    def speed(vec_env, threads):
        if (vec_env, threads) not in speeds:
            trial = replace(job, vec_env=vec_env, threads=threads, steps=ROUND).measure()
            speeds[vec_env, threads] = trial["steps_per_second"]
            print(f"{vec_env}, {threads} threads: {speeds[vec_env, threads]:,.0f}", file=sys.stderr)
        return speeds[vec_env, threads]

    vec_env = max(vec_envs, key=lambda x: speed(x, 1))
    return replace(job, vec_env=vec_env, threads=max({1, CORES}, key=lambda x: speed(vec_env, x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=4, help=f"of {ROUND} steps and an update")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    settings = {"n_steps": ROUND // ENVS, "batch_size": args.batch_size, "n_epochs": args.epochs}
    job = Training("stable_baselines3", "PPO", TASK, ENVS, ROUND, args.rounds * ROUND, settings)
    sides = {"PlugRL": fastest(job, [CLIENT]), "SB3": fastest(job, ["dummy", "subproc"])}
    turns = [[side.measure() for side in sides.values()] for _ in range(args.repeats)]

    print(f"{settings} on {CORES} cores: median of {args.repeats}\n")
    print("| VecEnv | Torch threads | Env steps a second | Time in updates |\n|---|---|---|---|")
    speeds = []
    for (name, side), runs in zip(sides.items(), zip(*turns, strict=True), strict=True):
        speeds.append(statistics.median(x["steps_per_second"] for x in runs))
        share = statistics.median(x["share_learning"] for x in runs)
        print(f"| {name}: {side.vec_env} | {side.threads} | {speeds[-1]:,.0f} | {share:.0%} |")
    ratio = speeds[0] / speeds[1]
    print(f"\n{ratio:.2f}x; the target of {TARGET}x is {'met' if ratio >= TARGET else 'missed'}")


if __name__ == "__main__":
    main()

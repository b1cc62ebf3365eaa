"""`plugrl train ... sac` beside the faster of Stable-Baselines3's SAC and SBX's.

    uv run --extra all --extra sb3 --with sbx-rl python benchmarks/sac_speed.py

The peers get the envs, networks, batch and update ratio that PlugRL's run records, and all update
the actor and the targets in every gradient step. Only the steady state is timed. The peers' threads
and train_freq are tried first. Flags that this script does not know go to `plugrl train`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from commands import BIN, run, steady_speed
from sb3_peers import Training

from plugrl_protocol.common.processes import usable_cores

CORES, TARGET = usable_cores(), 1.2
TASKS = {"Pendulum-v1": "classic-v1", "HalfCheetah-v5": "mujoco-v1"}
STARTS, WARM_UP = 512, 1024


def plugrl(task, steps, flags):
    """Its env steps a second, and the same training for SBX."""
    command = [BIN / "plugrl", "train", TASKS[task], "sac", "--env.name", task, "--exp-name", "x"]
    lengths = ["--algo.learning-starts", STARTS, "--algo.global-steps", WARM_UP + steps]
    with tempfile.TemporaryDirectory() as folder:
        run([*command, *lengths, *flags], folder)
        speed = steady_speed(Path(folder, "runs/x"), after=WARM_UP)
        server, client = (
            json.loads(Path(folder, f"runs/x/{side}_config.json").read_text())
            for side in ("server", "client")
        )
    algo, policy = server["settings"]["algo"], server["settings"]["policy"]
    envs = client["settings"]["num_envs"] * client["settings"]["num_procs"]
    settings = {key: algo[key] for key in ("batch_size", "buffer_size", "learning_starts", "tau")}
    settings |= {
        "policy_kwargs": {"net_arch": policy["hidden_dims"] or [256, 256]},
        "train_freq": (train_freq := max(algo["train_freq"] // envs, 1)),
        "gradient_steps": round(train_freq * envs * algo["update_ratio"]),
    }
    peer = Training("sbx", "SAC", task, envs, WARM_UP, steps, settings)
    return speed, peer


def rarer(job, factor):
    """The same update ratio in longer bursts."""
    bursts = {key: job.settings[key] * factor for key in ("train_freq", "gradient_steps")}
    return replace(job, settings=job.settings | bursts)


def describe(job):
    bursts = "train_freq {train_freq}, gradient_steps {gradient_steps}".format(**job.settings)
    return f"{job.library}, {job.threads} threads, {bursts}"


def fastest(job):
    def speed(trial):
        result = replace(trial, steps=WARM_UP).measure()["steps_per_second"]
        print(f"{trial.task}: {describe(trial)}: {result:,.0f}", file=sys.stderr)
        return result

    libraries = "sbx", "stable_baselines3"
    trials = [replace(job, library=x, threads=n) for x in libraries for n in {1, CORES}]
    speeds = list(map(speed, trials))
    best = trials[speeds.index(max(speeds))]
    # Shorter bursts only add calls.
    return rarer(best, 4) if speed(rarer(best, 4)) > max(speeds) else best


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    print(f"Env steps a second on {CORES} cores: median of {args.repeats}\n")
    print("| Task | PlugRL | Peer | Peer's speed | Ratio | Target |\n|---|---|---|---|---|---|")
    for task in args.tasks:
        ours, theirs, peer = [], [], None
        for _ in range(args.repeats):
            speed, same = plugrl(task, args.steps, flags)
            peer = peer or fastest(same)
            ours.append(speed)
            theirs.append(peer.measure()["steps_per_second"])
        mine, other = statistics.median(ours), statistics.median(theirs)
        verdict = f"{TARGET}x, {'met' if mine / other >= TARGET else 'missed'}"
        cells = task, f"{mine:,.0f}", describe(peer), f"{other:,.0f}", f"{mine / other:.2f}x"
        print(f"| {' | '.join(cells)} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()

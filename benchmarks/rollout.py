"""Rollouts through PlugRL's real commands, beside in-process peers with the same jitted policy.

    uv run --extra classic --extra mujoco --extra server --group bench python benchmarks/rollout.py

Each peer's settings are tried first. Then PlugRL and each peer's best few take turns, and the table
gives the best median of each.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from commands import run, serving

from plugrl_protocol.common.processes import usable_cores

CORES = usable_cores()
FINALISTS = {"gymnasium": 2, "envpool": 3}


@dataclass(frozen=True)
class Case:
    family: str
    task: str
    policy: str
    envs: int
    procs: int
    episodes: int
    targets: dict
    """The ratio to reach against each peer, or None."""
    gymnasium_modes: tuple

    def settings(self, peer):
        """Every (mode, env threads, JAX threads) that the peer might do best with."""
        threads = sorted({1, CORES})
        if peer == "gymnasium":
            return list(itertools.product(self.gymnasium_modes, [1], threads))
        modes = ["sync", "async"] if self.envs > 1 else ["sync"]
        return list(itertools.product(modes, threads, threads))


CARTPOLE = "classic-v1", "CartPole-v1", "categorical-policy"
CHEETAH = "mujoco-v1", "HalfCheetah-v5", "gaussian-policy"
NATIVE = "vector_entry_point"
CASES = {
    "cartpole-1": Case(
        *CARTPOLE, 1, 1, 4000, {"gymnasium": 0.35, "envpool": None}, ("single", "sync", NATIVE)
    ),
    "cartpole-4096": Case(
        *CARTPOLE, 4096, 1, 2_000_000, {"gymnasium": 0.7, "envpool": 3}, (NATIVE,)
    ),
    "halfcheetah-256": Case(
        *CHEETAH, 256, CORES, 512, {"gymnasium": 3, "envpool": 1.2}, ("sync", "async")
    ),
}


def plugrl(case):
    """The client's own `steps_per_second`, with all its checks and records on."""
    flags = f"--num-envs {case.envs // case.procs} --num-procs {case.procs}"
    flags += f" --total-episodes {case.episodes}"
    with serving(case.policy) as client:
        return client.speed(f"{case.family} --env.name {case.task} {flags}")


def in_process(case, peer, setting, seconds):
    mode, *threads = setting
    script = Path(__file__).resolve().with_name("peers.py")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, script, peer, mode, case.task, case.envs, *threads, seconds]
        return float(run(command, folder).split()[-1])


def measure(name, case, repeats):
    trials = {}
    for peer in case.targets:
        tried = {setting: in_process(case, peer, setting, 1) for setting in case.settings(peer)}
        for setting, speed in tried.items():
            print(f"{name}: {peer} {setting}: {speed:,.0f}", file=sys.stderr)
        # A setting with threads can have a lucky trial, so several stay in.
        for setting in sorted(tried, key=tried.get)[-FINALISTS[peer] :]:
            trials[peer, setting] = []
    plugrl(case)  # Fills the compilation caches.
    speeds, best = {"plugrl": []}, {}
    for _ in range(repeats):
        speeds["plugrl"].append(plugrl(case))
        for (peer, setting), measured in trials.items():
            measured.append(in_process(case, peer, setting, 2.5))
    for (peer, setting), measured in sorted(trials.items(), key=lambda x: statistics.median(x[1])):
        speeds[peer], best[peer] = measured, setting
    cells = {
        side: f"{statistics.median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})"
        for side, x in speeds.items()
    }
    for peer, target in case.targets.items():
        ratio = statistics.median(speeds["plugrl"]) / statistics.median(speeds[peer])
        verdict = f"{target}x, {'met' if ratio >= target else 'missed'}" if target else ""
        columns = name, cells["plugrl"], f"{peer}, {best[peer][0]}", cells[peer], f"{ratio:.2f}x"
        print(f"| {' | '.join(columns)} | {verdict} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(f"Env steps a second on {CORES} cores: median of {args.repeats} (least to most)\n")
    print("| Case | PlugRL | Peer | Peer's speed | Ratio | Target |\n|---|---|---|---|---|---|")
    for name in args.cases:
        measure(name, CASES[name], args.repeats)


if __name__ == "__main__":
    main()

"""Rollouts through PlugRL's real commands, beside in-process peers with the same jitted policy."""

import concurrent.futures
import functools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from commands import run, serving
from comparison import CORES, Row, fastest, in_turns

SECONDS, NATIVE = 2, "vector_entry_point"
NAMES = {
    "gymnasium": "Gymnasium",
    "envpool": "EnvPool",
    "plugrl": "Our env and policy in one process",
    "spread": "The same in a process for each core",
}


@dataclass(frozen=True)
class Case:
    task: str
    envs: int
    aims: dict
    """The ratio to reach against each peer, or None."""

    @property
    def is_classic(self):
        return not self.task.endswith("-v5")

    def axes(self, peer):
        """The modes, the env threads and the JAX threads that the peer might do best with."""
        if peer == "envpool":
            return ["async", "sync"][self.envs == 1 :], [min(CORES, self.envs), 1], [1, CORES]
        if peer != "gymnasium":
            return ["vector"], [1], [1, CORES][: 1 + (peer == "plugrl")]
        modes = ["sync", "async"] if self.envs > 1 else ["single", "sync", NATIVE]
        return [NATIVE] if self.is_classic and self.envs > 1 else modes, [1], [1, CORES]


SIMULATORS = {"envpool": 1.0, "gymnasium": 1.5}
CASES = {
    "CartPole-1": Case("CartPole-v1", 1, {"gymnasium": 0.35, "envpool": None}),
    "CartPole": Case("CartPole-v1", 4096, {"gymnasium": 0.7, "envpool": 3}),
    "Acrobot": Case("Acrobot-v1", 4096, {"envpool": 2}),
    "Pendulum": Case("Pendulum-v1", 4096, {"envpool": 2}),
    "MountainCar": Case("MountainCar-v0", 4096, {"envpool": 2}),
    "MountainCarContinuous": Case("MountainCarContinuous-v0", 4096, {"envpool": 2}),
    "HalfCheetah": Case(
        "HalfCheetah-v5", 256, {"envpool": 1.2, "gymnasium": 3, "plugrl": 0.9, "spread": None}
    ),
    **{
        name: Case(f"{name}-v5", 256, SIMULATORS)
        for name in ("Hopper", "Walker2d", "Swimmer", "Ant", "Humanoid")
    },
}


def over_the_wire(case, steps):
    """The client's own `steps_per_second`, with all its checks and records on."""
    family, procs = ("classic-v1", 1) if case.is_classic else ("mujoco-v1", CORES)
    is_discrete = case.task in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
    flags = f"--num-envs {case.envs // procs} --num-procs {procs} --num-episodes {steps}"
    flags += " --runner.groups 1" * (
        procs > 1
    )  # As `plugrl train` has it: workers overlap instead.
    policy = "categorical-policy" if is_discrete else "gaussian-policy"
    with serving(policy, "--algo.global-steps", str(steps)) as client:
        return client.speed(f"{family} --env.name {case.task} {flags}")


def in_process(case, peer, seconds, mode, *threads):
    copies = CORES if peer == "spread" else 1
    script = Path(__file__).resolve().with_name("peers.py")
    command = [
        sys.executable,
        script,
        peer,
        mode,
        case.task,
        case.envs // copies,
        *threads,
        seconds,
    ]
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = pool.map(run, [command] * copies, [folder] * copies)
        return sum(float(output.split()[-1]) for output in outputs)


def rows(name, repeats):
    case, sides, modes = CASES[name], [], []
    for peer in case.aims:
        best = fastest(functools.partial(in_process, case, peer, SECONDS / 2), *case.axes(peer))
        sides.append(functools.partial(in_process, case, peer, SECONDS, *best))
        modes.append(f", {best[0].replace(NATIVE, 'NumPy')}" * (best[0] != "vector"))
    # The first run fills the compilation caches, and the second sizes the others.
    speed = [over_the_wire(case, 30 * case.envs + 2000) for _ in range(2)][-1]
    ours, *theirs = in_turns(repeats, lambda: over_the_wire(case, int(speed * SECONDS)), *sides)
    work = f"{case.task} rollout, {case.envs} env{'s' * (case.envs > 1)}"
    for (peer, aim), mode, speeds in zip(case.aims.items(), modes, theirs, strict=True):
        yield Row(work, ours, NAMES[peer] + mode, speeds, aim)

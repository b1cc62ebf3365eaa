"""Throughput of `act` and of updates by batch size, on the device that the server would take.

    uv run --extra cuda python benchmarks/devices.py

Both go through the server's own code, from NumPy arrays to NumPy results, so transfers count. An
update is 4 epochs over 8 minibatches, and its figure is samples through gradient steps a second.
The CNN's are left out on a CPU, where they take many minutes.
"""

import argparse
import functools
import statistics
import time

import numpy as np

from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.algorithm.base import Transitions
from plugrl_server.policy.base import EnvDescription
from plugrl_server.policy.configs import Occasion
from plugrl_server.registry import ALGORITHMS, POLICIES

CASES = {
    "mlp": ("gaussian-policy", "ppo"),
    "cnn": ("categorical-policy", "ppo"),
    "flow": ("fpo-policy", "fpo"),
    "diffusion": ("dppo-policy", "dppo"),
}
EPOCHS, MINIBATCHES, MOST_IMAGES = 4, 8, 16_384
RNG = np.random.default_rng(0)


def observation(case, rows):
    """HalfCheetah's size, or Atari's."""
    if case == "cnn":
        return Observation({"frames": RNG.integers(256, size=(rows, 84, 84, 4), dtype="u1")}, {})
    return Observation({}, {"obs": RNG.standard_normal((rows, 17), np.float32)})


def seconds(call, patience):
    call(), call()
    times, until = [], time.perf_counter() + patience
    while (began := time.perf_counter()) < until or len(times) < 3:
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(case, device, act_sizes, update_sizes):
    policy = POLICIES.find(CASES[case][0])["default"]
    algo = ALGORITHMS.find(CASES[case][1])["default"]
    policy.device, algo.update_epochs = device, EPOCHS
    started = policy.start(Occasion(algo, 0, None))
    space = ActionSpace.assumed(6, policy.is_discrete)
    model = started.actor_for(EnvDescription(case, observation(case, 1), space))

    def rows(count):
        keys = RNG.integers(2**32, size=count, dtype=np.uint32)
        return model.inputs.select(observation(case, count)), keys

    def update(size):
        algo.batch_size, learner = size, algo.learner(model, 0)
        inputs, keys = rows(count := max(MINIBATCHES * size // learner.parts, 1))
        notes, never = model.act(inputs, keys)[1], np.zeros(count, bool)
        reward, steps = RNG.standard_normal(count, np.float32), np.ones(count, np.int32)
        batch = Transitions(inputs, notes, reward, inputs, never, never, steps, keys % 64)
        return EPOCHS * count * learner.parts / seconds(lambda: learner.update(batch, 0), 0.5)

    acts = [n / seconds(functools.partial(model.act, *rows(n)), 0.3) for n in act_sizes]
    device = started.metadata()["device"]
    most = np.inf if case != "cnn" else 0 if "cpu" in device else MOST_IMAGES // MINIBATCHES
    updates = [update(size) if size <= most else None for size in update_sizes]
    cells = [f"{x:,.0f}" if x else "" for x in acts + updates]
    print(f"| {case} | {device} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument("--act", nargs="*", type=int, default=[1, 16, 256, 4096])
    parser.add_argument("--update", nargs="*", type=int, default=[256, 2048, 16_384])
    args = parser.parse_args()
    names = [f"Act, {n}" for n in args.act] + [f"Update, {n}" for n in args.update]
    print(f"Rows a second\n\n| Policy | Device | {' | '.join(names)} |")
    print("|---" * (2 + len(names)) + "|")
    for case in args.cases:
        measure(case, args.device, args.act, args.update)


if __name__ == "__main__":
    main()

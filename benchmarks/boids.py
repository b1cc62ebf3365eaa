"""boids-v1's step, beside the tests' dense version in NumPy and under `jax.jit`.

    uv run --extra boids --extra server python benchmarks/boids.py

All step the same flocks with the same actions, taking turns. PlugRL's time is that of the env's
whole `step`, checks included. Each dense version counts in whichever of float32 and float64 is
faster, and JAX's arrays stay on its device.
"""

import functools
import runpy
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_env_client.envs.boids.boids_env import BoidsEnv

DENSE = runpy.run_path(str(Path(__file__).parents[1] / "tests/dense_boids.py"))
TARGETS = {100: {"numpy": 20, "jax": 3}, 2000: {"jax": 30}, 20_000: {}}
"""For each size of flock, the ratio to reach against each peer."""
ROUNDS = 9
STRETCH = 20
"""Steps in a row: enough to be timed, and too few for a flock to change its density."""
POLICIES = {
    "scattered": lambda seen, rng: rng.uniform(-1, 1, (len(seen), 1)).astype(np.float32),
    "flocking": lambda seen, rng: DENSE["flocking_rule"](seen),
}


def flight(count, policy):
    """For each round, the poses at some point of one episode and the actions that follow."""
    env, rng = BoidsEnv(num_envs=count), np.random.default_rng(0)
    observation, _ = env.reset(seed=0)
    for _ in range(ROUNDS):
        poses, actions = env.poses(), []
        for _ in range(STRETCH):
            actions.append(policy(observation.states["obs"], rng))
            observation = env.step(actions[-1])[0]
        yield poses, actions


def time_env(env, poses, actions):
    env.reset(options={"initial_state": poses})
    began = time.perf_counter()
    for action in actions:
        env.step(action)
    return (time.perf_counter() - began) / len(actions)


def time_dense(step, xp, dtype, poses, actions):
    state = [xp.asarray(column.astype(dtype)) for column in poses.T]
    # A large flock's steps are slow, and cost the same wherever the boids are.
    actions = [xp.asarray(x.astype(dtype)) for x in actions[: max(1, 2000 // len(poses))]]
    began = time.perf_counter()
    for action in actions:
        state, _, _ = step(*state, action)
    jax.block_until_ready(state)
    return (time.perf_counter() - began) / len(actions)


def measure(count, policy):
    """The median seconds of a step, for PlugRL and for each peer."""
    steps = {
        "numpy": (functools.partial(DENSE["step"], np), np),
        "jax": (jax.jit(functools.partial(DENSE["step"], jnp)), jnp),
    }
    timers = {("plugrl", None): functools.partial(time_env, BoidsEnv(num_envs=count))} | {
        (peer, dtype): functools.partial(time_dense, *steps[peer], dtype)
        for peer in TARGETS[count]
        for dtype in (np.float32, np.float64)
    }
    times = {key: [] for key in timers}
    for index, stretch in enumerate(flight(count, policy)):
        for key, timer in timers.items():
            if index == 0:
                timer(*stretch)  # Compiles.
            times[key].append(timer(*stretch))
    best = {}
    for (name, _), values in times.items():
        best[name] = min(best.get(name, np.inf), statistics.median(values))
    return best


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print("| Boids | Flight | us a step | ns a boid | Dense versions |\n|---|---|---|---|---|")
    for count, targets in TARGETS.items():
        for name, policy in POLICIES.items():
            times = measure(count, policy)
            own = times["plugrl"]
            peers = "; ".join(
                f"{peer} {times[peer] * 1e6:,.0f} us, {times[peer] / own:.1f}x (target {target}x)"
                for peer, target in targets.items()
            )
            print(f"| {count:,} | {name} | {own * 1e6:,.1f} | {own / count * 1e9:.0f} | {peers} |")


if __name__ == "__main__":
    main()

"""One in-process rollout by a peer, sampling from the same jitted policy as PlugRL's server.

Prints env steps a second. `rollout.py` runs it, in a fresh process for each measurement.
"""

import argparse
import time

import gymnasium as gym
import numpy as np

from plugrl_env_client.catalog import find_family
from plugrl_env_client.runner.driver import describe_space
from plugrl_protocol.common.processes import reuse_freed_memory
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import any_of
from plugrl_protocol.seeds import KEY_STRIDE
from plugrl_server.algorithm.configs import EvalConfig
from plugrl_server.policy.base import STATE, EnvDescription
from plugrl_server.policy.configs import NetworkConfig, Occasion

WARM_UP_S = 0.3


def make_policy(task, jax_threads):
    """A function from observations to actions, around the server's own `act`."""
    config, env = NetworkConfig(cpu_threads=jax_threads), gym.make(task)
    sample = Observation({}, {"obs": env.observation_space.sample()[None]})
    description = EnvDescription(task, sample, describe_space(env.action_space, task))
    model = config.start(Occasion(EvalConfig(), 0, None)).actor_for(description)
    # Made ahead, so that the peer does not pay for keeping keys.
    stock = np.arange(2**20, dtype=np.uint32) * KEY_STRIDE
    used = 0

    def policy(observation):
        nonlocal used
        count = len(observation)
        used = (used + count) % (len(stock) - count)
        state = observation.astype(np.float32, copy=False)
        return model.act({STATE: state}, stock[used : used + count])[0][0]

    return policy


def single(env, policy):
    """Each generator yields the env steps of one round."""
    observation, _ = env.reset(seed=0)
    while True:
        observation, _, terminated, truncated, _ = env.step(policy(observation[None])[0])
        if terminated or truncated:
            observation, _ = env.reset()
        yield 1


def vector(env, policy):
    observation, _ = env.reset()
    while True:
        observation, _, terminated, truncated, _ = env.step(policy(observation))
        # A row that has just ended spends its next turn on a reset, which is no env step.
        yield len(observation) - np.count_nonzero(terminated | truncated)


def own(env, policy):
    """PlugRL's env, which leaves the resets to its caller."""
    observation, _ = env.reset(seed=0)
    while True:
        observation, _, terminated, truncated, _ = env.step(policy(observation.states["obs"]))
        if any_of(terminated) or any_of(truncated):
            ended = (terminated | truncated).nonzero()[0]
            observation, _ = env.reset(options={"reset_indices": ended})
        yield env.num_envs


def overlapped(pool, policy):
    pool.async_reset()
    while True:
        observation, _, terminated, truncated, info = pool.recv()
        pool.send(policy(observation), info["env_id"])
        yield len(observation) - np.count_nonzero(terminated | truncated)


def make_env(peer, mode, task, envs, threads):
    if peer == "envpool":
        import envpool

        batch = envs // 2 if mode == "async" else envs
        pool = envpool.make_gymnasium(task, num_envs=envs, batch_size=batch, num_threads=threads)
        return pool, overlapped if mode == "async" else vector
    if peer != "gymnasium":
        family = find_family("mujoco-v1" if task.endswith("-v5") else "classic-v1")
        return family.env_class(family.config_class(name=task), envs), own
    if mode == "single":
        return gym.make(task, disable_env_checker=True), single
    lean = {} if mode == "vector_entry_point" else {"disable_env_checker": True}
    return gym.make_vec(task, envs, vectorization_mode=mode, **lean), vector


def speed(rounds, seconds):
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += next(rounds)
    return steps / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peer", "mode", "task"):
        parser.add_argument(name)
    for name in ("envs", "env_threads", "jax_threads"):
        parser.add_argument(name, type=int)
    parser.add_argument("seconds", type=float)
    args = parser.parse_args()
    reuse_freed_memory()  # As PlugRL's processes do.
    # Before JAX starts, since Gymnasium's async mode forks.
    env, play = make_env(args.peer, args.mode, args.task, args.envs, args.env_threads)
    rounds = play(env, make_policy(args.task, args.jax_threads))
    next(rounds)
    speed(rounds, WARM_UP_S)
    print(speed(rounds, args.seconds))
    env.close()


if __name__ == "__main__":
    main()

"""`classic-v1` stepping alone, beside Gymnasium's vector envs. Both reset the episodes that end."""

import functools
import itertools

import gymnasium as gym
import numpy as np
from comparison import Row, fastest, in_turns
from peers import make_env, speed

TASK, AIMS = "CartPole-v1", {1: 6, 64: 6, 4096: 1.5}


def measure(envs, peer, mode):
    env, play = make_env(peer, mode, TASK, envs, 1)
    actions = itertools.cycle(np.random.default_rng(0).integers(2, size=(997, envs)))
    rounds = play(env, lambda _: next(actions))
    speed(rounds, 0.1)
    result = speed(rounds, 0.5)
    env.close()
    return result


def rows(name, repeats):
    for envs, aim in AIMS.items():
        theirs = functools.partial(measure, envs, "gymnasium")
        [mode] = fastest(theirs, [gym.VectorizeMode.VECTOR_ENTRY_POINT.value, "sync"])
        sides = functools.partial(measure, envs, "plugrl", ""), functools.partial(theirs, mode)
        ours, others = in_turns(3 * repeats, *sides)
        work = f"{TASK} stepping alone, {envs} env{'s' * (envs > 1)}"
        yield Row(work, ours, f"Gymnasium, {'sync' if mode == 'sync' else 'NumPy'}", others, aim)

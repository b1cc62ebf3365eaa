"""Each kind of learner, on made-up transitions. As a script, it saves what updates change."""

import sys
from dataclasses import replace

import jax
import numpy as np

from plugrl_protocol.spaces import ActionSpace
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.generation import Generation
from plugrl_server.policy.base import STATE, TICKET, Inputs
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec
from plugrl_server.registry import ALGORITHMS, POLICIES

ROWS = 60
STATES, IMAGES = Inputs({"obs": 5}), Inputs({}, {"camera": (36, 36, 3)})
# Minibatches of 30 do not divide among four devices.
EPOCHS = {"batch_size": 30, "update_epochs": 2}
CASES = {
    "mlp": ("gaussian-policy", STATES, "ppo", EPOCHS),
    "cnn": ("gaussian-policy", IMAGES, "ppo", EPOCHS),
    "flow": ("fpo-policy", STATES, "fpo", EPOCHS),
    "diffusion": ("dppo-policy", STATES, "dppo", EPOCHS | {"batch_size": 200}),
    "sac": ("sac-policy", STATES, "sac", {"learning_starts": 0, "update_ratio": 0.1}),
    "population": ("gaussian-policy", STATES, "ars", {"population_size": ROWS}),
}


def build(case):
    policy, inputs, algo, settings = CASES[case]
    kind, config = POLICIES.find(policy)["default"], ALGORITHMS.find(algo)["default"]
    spec = PolicySpec(policy, inputs, ActionSpace.assumed(2, False), (16,), 1, kind.usual_options)
    network = kind.network(spec)
    model = Model(network, network.init(0), config.is_greedy, takes_notes=True)
    return replace(config, **settings).learner(model, 0)


def observe(learner, rng, rows=ROWS):
    inputs = learner.model.inputs
    seen = {
        f"image/{k}": rng.integers(256, size=(rows, *x), dtype="u1")
        for k, x in inputs.images.items()
    }
    return seen or {STATE: rng.standard_normal((rows, inputs.state_size), np.float32)}


def collect(learner, number):
    """One step of each of `ROWS` envs, which pay for a high first number in the action."""
    rng, jobs = np.random.default_rng(number), learner.plan(number)
    seen, keys = observe(learner, rng), rng.integers(2**32, size=ROWS, dtype=np.uint32)
    chunk, notes = learner.actor.act(
        seen | ({TICKET: np.array(jobs.tickets)} if jobs else {}), keys
    )
    ended, steps = np.ones(ROWS, bool), np.ones(ROWS, np.int32)
    reward = np.array(chunk[0, :, 0], np.float32)
    if jobs:
        return Generation(reward, steps, ROWS, seen[STATE].mean(0), seen[STATE].var(0), None)
    return Transitions(seen, notes, reward, observe(learner, rng), ~ended, ended, steps, keys)


def update(learner, number):
    assert learner.update(collect(learner, number), number * ROWS)


if __name__ == "__main__":
    file, *cases = sys.argv[1:]
    found = {}
    for case in cases:
        learner = build(case)
        before = jax.device_get(learner.model.weights.params)
        for number in range(2):
            update(learner, number)
        after = learner.model.weights.params
        assert all(len(x.devices()) == jax.device_count() for x in after.values())
        found[case] = np.concatenate([np.ravel(after[k] - x) for k, x in before.items()])
    np.savez(file, **found)

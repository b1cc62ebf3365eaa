"""Learners on made-up transitions. As a script, it trains or resumes a run of each it is given."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.algorithm.base import Transitions
from plugrl_server.archive import Archive
from plugrl_server.config import ServerConfig
from plugrl_server.policy.base import STATE, EnvDescription
from plugrl_server.policy.configs import Occasion
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec
from plugrl_server.registry import ALGORITHMS
from plugrl_server.serving.episodes import Episodes
from plugrl_server.training import Training

ROWS = 32
SPACE = ActionSpace((2,), (0.0, -1.0), (4.0, 1.0))
ENV = EnvDescription("made-up", Observation({}, {"obs": np.zeros((1, 3))}), SPACE)
_ON_POLICY = {"buffer_size": ROWS, "batch_size": 1000, "update_epochs": 1}
# The replay has wrapped round by the second update.
_SAC = {"buffer_size": 50, "batch_size": 8, "train_freq": ROWS, "learning_starts": 40}


def configs(algorithm, policy=None, **settings):
    algo = ALGORITHMS.find(algorithm)["default"]
    algo = replace(algo, **(_SAC if algorithm == "sac" else _ON_POLICY) | settings)
    return algo.policy_class(hidden_dims=(8,), **policy or {}), algo


def learner(algorithm, policy=None, **settings):
    """With large random weights, since fresh ones give outputs too near 0 to test a formula."""
    policy, algo = configs(algorithm, policy, **settings)
    network = policy.network(PolicySpec.for_env(policy, algo, ENV))
    weights = network.init(0)
    weights = weights._replace(params=shaken(weights.params, 0.3))
    return algo.learner(Model(network, weights, deterministic=False, takes_notes=True), 0)


def shaken(params, deviation, seed=0):
    rng = np.random.default_rng(seed)
    noise = {name: rng.normal(0, deviation, x.shape) for name, x in params.items()}
    return {name: np.float32(x + noise[name]) for name, x in params.items()}


def collect(actor, seed, **fields):
    """Rows of four slots that are new with each seed, as they are after a resume."""
    rng = np.random.default_rng(seed)
    seen, after = ({STATE: x} for x in rng.normal(1, 1, (2, ROWS, 3)).astype(np.float32))
    _, notes = actor.act(seen, keys(seed))
    ending, steps = rng.integers(6, size=ROWS), rng.integers(actor.horizon, size=ROWS) + 1
    reward, slot = rng.normal(size=ROWS).astype(np.float32), np.arange(ROWS) % 4 + 4 * seed
    batch = Transitions(seen, notes, reward, after, ending == 0, ending == 1, steps, slot)
    return replace(batch, **fields)


def keys(seed):
    return np.random.default_rng(seed).integers(2**32, size=ROWS, dtype=np.uint32)


def two_layers(params, name, inputs, activation):
    """The network of `configs` in float64 NumPy."""
    (w0, b0), (w1, b1) = (
        [np.asarray(params[f"{name}.{layer}.{kind}"], float) for kind in ("weight", "bias")]
        for layer in (0, 1)
    )
    return activation(np.hstack(inputs) @ w0 + b0) @ w1 + b1


def denoiser(params, state, x, time, head="actor"):
    angles = np.broadcast_to(time, len(x))[:, None] * [1, 2, 4, 8]
    inputs = state, x.reshape(len(x), -1), np.cos(angles), np.sin(angles)
    return two_layers(params, head, inputs, lambda z: z / (1 + np.exp(-z))).reshape(x.shape)


def _train(algorithm):
    run, more = Path(algorithm), {} if algorithm == "sac" else {"batch_size": 16}
    policy, algo = configs(algorithm, global_steps=4 * ROWS, save_interval=2, **more)
    saved = {"algorithm": algorithm, "seed": 0, "checkpoints": "checkpoints"}
    archive = Archive(ServerConfig(policy=policy, algo=algo), run, saved if run.exists() else None)
    started = policy.start(Occasion(algo, 0, archive.resumed))
    started.actor_for(ENV)
    training = Training(algo, 0, started, archive, Episodes(0, None, False), None)
    training.start()
    print(algorithm, "from", training.step)
    while not training.is_finished:
        training.buffer.add((0, 0), collect(training.learner.actor, training.updates))
        training.update()
        training.save_if_due()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        _train(name)

"""The learner receives exactly what the envs executed."""

import contextlib
import queue
import signal
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import WAIT_S, relay, until

from plugrl_protocol.common.command import Interrupted, Signals
from plugrl_protocol.rows import MAX_ENVS
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.on_policy_algorithm import PPOConfig
from plugrl_server.config import ServerConfig
from plugrl_server.main import run_server
from plugrl_server.policy.configs import GaussianConfig


@dataclass
class Witness:
    batches: list = field(default_factory=list)
    state = replay = None

    def take_over(self, model, seed):
        self.model = self.actor = model
        return self

    def plan(self, updates):
        return None

    def update(self, batch, step):
        self.batches.append(batch)
        return {}


@pytest.fixture
def witnessed(shell, monkeypatch):
    """The real server with chunks of 4, whose learner keeps each transition as it comes."""
    witness, ports, signals = Witness(), queue.Queue(), Signals()
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr(PPOConfig, "learner", witness.take_over)
    policy = GaussianConfig(action_horizon=4, action_dim=3, state_keys=("t", "a"))
    algo = PPOConfig(buffer_size=1, save_interval=10**6)
    config = ServerConfig(port=0, exp_name="server", policy=policy, algo=algo)

    def serve():
        with contextlib.suppress(Interrupted):
            run_server(config, signals, on_port=ports.put)

    (thread := threading.Thread(target=serve)).start()
    yield ports.get(timeout=WAIT_S), witness
    signals.received = signal.SIGTERM
    thread.join()


def check_against_the_probe(batch, limit, knows_steps=True):
    before, after = batch.observation["state"], batch.next_observation["state"]
    steps, time = (after[:, 0] - before[:, 0]).astype(int), after[:, 0]
    np.testing.assert_array_equal(batch.reward, steps)
    if knows_steps:
        np.testing.assert_array_equal(batch.steps, steps)
    last_action = batch.notes["action"][np.arange(len(batch)), steps - 1]
    np.testing.assert_array_equal(after[:, 1:], last_action.clip(-1, 1))
    np.testing.assert_array_equal(batch.terminated, time == 3 + 2 * (batch.slot % MAX_ENVS % 3))
    np.testing.assert_array_equal(batch.truncated, time == limit)
    ended = batch.terminated | batch.truncated
    for slot in np.unique(batch.slot):
        rows = np.flatnonzero(batch.slot == slot)
        np.testing.assert_array_equal(before[rows[1:]], (after * ~ended[:, None])[rows[:-1]])
    return ended


@pytest.mark.parametrize(
    ("flags", "features"),
    [
        ("probe-v1 --runner.groups 2", None),
        ("probe-v1 --runner.replan-steps 3 --no-reuse-feedback-obs", None),
        ("whole-v1", None),
        ("whole-v1", ()),
        ("probe-v1 --runner.groups 3", ("reuse-feedback-obs", "env-groups", "episode-details")),
    ],
)
def test_with_chunks_processes_and_ragged_endings(shell, witnessed, flags, features):
    server_port, witness = witnessed
    layout = "--num-procs 3 --num-envs 5 --total-episodes 100 --runner.max-episode-steps 5"
    with relay(server_port, features) as port:
        shell.client(port, f"{flags} {layout} --exp-name a").wait()
    env_steps = shell.json("a/summary.json")["env_steps"]
    until(lambda: sum(batch.reward.sum() for batch in witness.batches) >= env_steps)
    batch = Transitions.combine(witness.batches)
    ended = check_against_the_probe(batch, limit=5, knows_steps=features != ())
    assert batch.reward.sum() == env_steps and len(np.unique(batch.slot)) == 15
    lengths = [row["length"] for row in shell.episodes("a")]
    assert sorted(batch.next_observation["state"][ended, 0]) == sorted(lengths)
    assert (batch.terminated & batch.truncated).any() and (~batch.terminated & ended).any()


@pytest.mark.parametrize("env", ["probe-v1", "whole-v1"])
def test_a_reconnect_neither_replays_nor_joins(shell, witnessed, env):
    server_port, witness = witnessed
    with relay(server_port, cut_after=(3, 4)) as port:
        shell.client(port, f"{env} --num-envs 3 --num-episodes 30 --exp-name a").wait()
    summary = shell.json("a/summary.json")
    assert (summary["reconnects"], summary["errors"], summary["episodes"]) == (2, 0, 30)
    assert summary["env_steps"] == sum(row["length"] for row in shell.episodes("a"))
    until(lambda: sum((batch.terminated).sum() for batch in witness.batches) == 30)
    batch = Transitions.combine(witness.batches)
    check_against_the_probe(batch, limit=None)
    assert len(np.unique(batch.slot)) == 9 and batch.steps.sum() <= summary["env_steps"]

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learners import ROWS, collect, keys, learner, shaken, two_layers
from scipy.stats import kstest, norm
from support import until

from plugrl_protocol.errors import Refusal
from plugrl_server.algorithm.replay import Replay
from plugrl_server.algorithm.sac import SoftUpdate
from plugrl_server.policy.base import STATE


def relu(x):
    return np.maximum(x, 0)


def sample(params, state, noise):
    mean, spread = np.hsplit(two_layers(params, "actor", [state], relu), 2)
    deviation = np.exp(np.interp(np.tanh(spread), [-1, 1], [-5, 2]))
    u = mean + deviation * noise
    return np.tanh(u), (norm.logpdf(u, mean, deviation) + 2 * np.log(np.cosh(u))).sum(1)


def q_values(params, state, action):
    return np.array([two_layers(params, f"critic.q{i}", [state, action], relu)[:, 0] for i in "01"])


def test_a_worked_gradient_step():
    sac = learner("sac", gamma=0.9, tau=0.25, init_temperature=0.5)
    update, params = SoftUpdate(sac.config, sac.model), sac.model.weights.params
    state = update.init(params)
    state = state._replace(target=shaken(state.target, 0.2))
    update.replay.add(batch := collect(sac.model, 0))
    rows = update.replay.split(update.replay.rows())
    noise = np.random.default_rng(0).normal(size=(ROWS, 2, 2)).astype(np.float32)
    seen, after = batch.observation[STATE], batch.next_observation[STATE]

    # A time limit bootstraps like any other step. Only a termination does not.
    assert batch.terminated.any() and batch.truncated.any()
    action, log_prob = sample(params, after, noise[:, 0])
    soft = q_values(state.target, after, action).min(0) - 0.5 * log_prob
    y = np.where(batch.terminated, batch.reward, batch.reward + 0.9 * soft)
    target = jax.jit(update.target)(params, state, rows, noise[:, 0])
    np.testing.assert_allclose(target, y, atol=2e-3)

    new, new_state, terms = jax.jit(update.step)(params, state, rows, noise)
    q_loss = sum(np.mean((q - y) ** 2) for q in q_values(params, seen, batch.notes["action"]))
    action, log_prob = sample(params, seen, noise[:, 1])
    actor_loss = np.mean(0.5 * log_prob - q_values(new, seen, action).min(0))
    np.testing.assert_allclose(terms, [q_loss, actor_loss, -log_prob.mean(), 0.5], rtol=1e-3)
    for name, x in state.target.items():
        np.testing.assert_allclose(new_state.target[name], 0.75 * x + 0.25 * new[name], atol=1e-6)

    # Adam's first step is as long as its rate. The temperature rises if entropy is below -2.
    for name, rate in ("actor.1.bias", 3e-4), ("critic.q1.1.bias", 1e-3):
        np.testing.assert_allclose(abs(np.asarray(new[name]) - params[name]), rate, rtol=1e-2)
    rise = 1e-3 * np.sign(log_prob.mean() - 2)
    assert new_state.log_alpha == pytest.approx(np.log(0.5) + rise, abs=1e-5)


def test_actions_are_uniform_until_learning_starts():
    sac = learner("sac", update_ratio=0.5)
    seen = collect(sac.model, 0).observation
    assert sac.learn(collect(sac.actor, 0), 0) == {"train/gradient_steps": 0}
    chunk, notes = sac.actor.act(seen, keys(1))
    assert kstest(notes["action"].ravel(), "uniform", (-1, 2)).pvalue > 0.01
    np.testing.assert_allclose(chunk[0], notes["action"] * [2, 1] + [2, 0], atol=1e-6)
    assert sac.learn(collect(sac.actor, 1), ROWS)["train/gradient_steps"] == (64 - 40) / 2
    np.testing.assert_array_equal(sac.actor.act(seen, keys(1))[0], sac.model.act(seen, keys(1))[0])


@given(st.integers(1, 8), st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_the_replay_keeps_the_latest_rows_and_samples_alike_once_restored(capacity, sizes):
    replay, restored = Replay(capacity, 1, 1), Replay(capacity, 1, 1)
    rows = np.arange(5 * sum(sizes)).reshape(-1, 5)
    for part in np.split(rows, np.cumsum(sizes)[:-1]):
        replay.extend(part)
    np.testing.assert_array_equal(replay.rows(), rows[-capacity:])
    restored.extend(replay.rows())
    drawn, again = (x.sample(np.random.default_rng(0), (200,)) for x in (replay, restored))
    np.testing.assert_array_equal(drawn, again)
    np.testing.assert_array_equal(np.unique(drawn, axis=0), rows[-capacity:])


@pytest.mark.slow
def test_the_update_ratio_holds_with_one_client_and_with_three(shell):
    settings = "--algo.learning-starts 100 --algo.update-ratio 0.5 --algo.batch-size 8"
    server = shell.server(f"sac-policy sac {settings} --policy.hidden-dims 8 --exp-name sac")
    file = shell.path("sac/metrics.jsonl")
    for clients, envs in enumerate([1, 7, 100], 1):
        shell.client(server.port, f"probe-v1 --num-envs {envs}")
        server.expect(rf"(?s)(joined.*){{{clients}}}")
        enough = file.read_text().count("\n") + 10
        until(lambda enough=enough: file.read_text().count("\n") > enough)
    server.stop()
    rows = shell.rows("sac/metrics.jsonl")
    for row in rows:
        assert row["train/gradient_steps"] == max(row["step"] - 100, 0) // 2
    # The clients waited, rather than run ahead of the learner or have their steps dropped.
    ahead = [row["env_steps"] - row["step"] for row in rows]
    assert max(ahead[:10]) <= 1 and 0 <= min(ahead) <= max(ahead) <= 2 * 108


@pytest.mark.parametrize("capacity", [10**14, 10**20])
def test_a_replay_that_cannot_be_held_turns_away_only_the_client(capacity):
    with pytest.raises(Refusal, match=r"lower --algo\.buffer-size"):
        Replay(capacity, 100, 1)

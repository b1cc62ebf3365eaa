from dataclasses import replace

import jax
import numpy as np
import pytest

from plugrl_protocol.spaces import ActionSpace
from plugrl_server import trees
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.on_policy import Samples
from plugrl_server.algorithm.on_policy_algorithm import PPOConfig
from plugrl_server.algorithm.ppo import PPO
from plugrl_server.checkpoints import Checkpoint
from plugrl_server.policy.actor_critic import ActorCritic
from plugrl_server.policy.base import STATE, Inputs
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec

ROWS = 64
CONFIG = PPOConfig(buffer_size=ROWS, batch_size=ROWS, update_epochs=1)


def learner(config=CONFIG, discrete=False, horizon=1):
    spec = PolicySpec("", Inputs({"obs": 3}), ActionSpace.assumed(2, discrete), (16,), horizon)
    policy = ActorCritic(spec)
    model = Model(policy, policy.init(0), deterministic=False, takes_notes=True)
    return PPO(config, model, 0), model


def collect(model, seed, **fields):
    rng = np.random.default_rng(seed)
    seen = {STATE: rng.normal(5, 3, (ROWS, 3)).astype(np.float32)}
    _, notes = model.act(seen, rng.integers(2**32, size=ROWS, dtype=np.uint32))
    never, steps = np.zeros(ROWS, bool), np.ones(ROWS, np.int32)
    reward, slot = rng.normal(size=ROWS).astype(np.float32), np.arange(ROWS) % 4 + 4 * seed
    return replace(Transitions(seen, notes, reward, seen, never, never, steps, slot), **fields)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_first_ratio_is_one_although_the_statistics_move(discrete):
    ppo, model = learner(discrete=discrete)
    for seed in range(3):
        metrics = ppo.learn(collect(model, seed), seed * ROWS)
        assert metrics["losses/approx_kl"] == pytest.approx(0, abs=1e-6)
    seen = np.concatenate([collect(model, seed).observation[STATE] for seed in range(3)])
    np.testing.assert_allclose(model.weights.moments[:2], [seen.mean(0), seen.var(0)], rtol=1e-5)


@pytest.mark.parametrize(("terminated", "expected"), [(True, 1.0), (False, 2.0)])
def test_the_critic_learns_a_known_value(terminated, expected):
    """Paid 1 a step at gamma 0.5, a state is worth 1 if that ends it, and 2 if only time does."""
    changes = {"gamma": 0.5, "normalize_rewards": False, "learning_rate": 0.01, "update_epochs": 20}
    ppo, model = learner(replace(CONFIG, **changes))
    ended = np.full(ROWS, terminated)
    for seed in range(40):
        fields = {"reward": np.ones(ROWS, np.float32), "terminated": ended, "truncated": ~ended}
        ppo.learn(batch := collect(model, seed, **fields), 0)
    features = model.policy.normalize(model.weights.moments, batch.observation)
    values = model.policy.value(model.weights.params, features[STATE])
    np.testing.assert_allclose(values, expected, atol=0.1)


def test_worked_loss():
    class Fixed:
        def encode(self, params, normalized):
            return None

        def assess(self, params, features, action):
            return np.log([[1.5, 9.0], [0.5, 9.0]]), np.full((2, 2), 0.25)

        def value(self, params, features):
            return np.array([1.0, 0.0])

    def loss(config):
        ppo, _ = learner(config, horizon=2)
        ppo.policy, notes = Fixed(), {"action": None, "log_prob": np.zeros((2, 2))}
        samples = Samples(None, notes, np.ones(2), np.zeros(2), np.array([2.0, 1.0]))
        total, terms = ppo.loss(None, samples, 0, samples.advantage)
        return np.mean(total), np.mean(terms, axis=1)

    total, terms = loss(config := replace(CONFIG, ent_coef=0.1))
    # The ratios are 1.5, clipped to 1.2, and 0.5. The second action of each chunk never ran.
    policy_loss, approx_kl = -(1.2 * 2 + 0.5 * 1) / 2, -np.log(0.75) / 2
    np.testing.assert_allclose(terms, [policy_loss, 0.5, approx_kl, 1, 0.25], rtol=1e-6)
    assert total == pytest.approx(policy_loss + 0.5 * 0.5 - 0.1 * 0.25)
    _, terms = loss(replace(config, clip_vloss=True))
    assert terms[1] == pytest.approx((1.8**2 + 1) / 4)


def test_the_reward_scale_follows_episodes_from_batch_to_batch():
    ppo, model = learner()
    rng, running, returns = np.random.default_rng(0), np.zeros(4), []
    for seed in range(3):
        batch = collect(model, seed, slot=np.arange(ROWS) % 4, truncated=rng.random(ROWS) < 0.05)
        ppo.learn(batch, 0)
        for slot, reward, ended in zip(batch.slot, batch.reward, batch.truncated, strict=True):
            returns.append(0.99 * running[slot] + reward)
            running[slot] = 0 if ended else returns[-1]
    assert ppo.state.returns.variance == pytest.approx(np.var(returns), rel=1e-4)


def test_target_kl_and_annealing():
    changes = {"update_epochs": 50, "learning_rate": 0.01, "target_kl": 0.01, "global_steps": 400}
    ppo, model = learner(replace(CONFIG, **changes))
    metrics = ppo.learn(collect(model, 0), 100)
    assert 1 < metrics["losses/epochs"] < 50 and metrics["losses/approx_kl"] > 0.01
    assert metrics["train/learning_rate"] == pytest.approx(0.0075)


def test_an_update_that_is_not_finite_changes_nothing():
    ppo, model = learner()
    before = model.weights, ppo.state
    assert ppo.update(collect(model, 0, reward=np.full(ROWS, 3e38, np.float32)), 0) == {}
    assert_same((model.weights, ppo.state), before)


def test_a_restored_learner_makes_the_same_next_update(tmp_path):
    (ppo, model), (restored, its_model) = learner(), learner()
    ppo.learn(collect(model, 0), 0)
    saved = Checkpoint("ppo", model.policy.spec, 0, 0, 0)
    saved.save(tmp_path, {"all": trees.to_bytes((model.weights, ppo.state))})
    its_model.weights, restored.state = trees.load(
        saved, "all", like=(its_model.weights, restored.state)
    )
    ppo.learn(collect(model, 1), ROWS)
    restored.learn(collect(its_model, 1), ROWS)
    assert_same((its_model.weights, restored.state), (model.weights, ppo.state))


def test_clipped_rewards_teach_what_their_signs_would():
    (clipping, model), (plain, other) = learner(replace(CONFIG, clip_rewards=True)), learner()
    clipping.learn(batch := collect(model, 0), 0)
    plain.learn(replace(batch, reward=np.sign(batch.reward)), 0)
    assert_same(model.weights, other.weights)

import numpy as np
import pytest
from scipy import stats

from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.actor_critic import ActorCritic
from plugrl_server.policy.base import STATE, Inputs
from plugrl_server.policy.configs import GaussianConfig
from plugrl_server.policy.dummy import RandomActor
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec

KEYS = np.arange(20_000, dtype=np.uint32)
ZEROS = {STATE: np.zeros((len(KEYS), 2), np.float32)}


def model(space, horizon=1, bias=0.0, deterministic=False, inputs=None):
    policy = ActorCritic(PolicySpec("", inputs or Inputs({"obs": 2}), space, (8,), horizon))
    weights = policy.init(0, GaussianConfig(init_log_std=-0.5))
    weights.params["actor.1.bias"][:] = bias
    return Model(policy, weights, deterministic, takes_notes=True)


def test_gaussian_samples_follow_their_log_probability_and_only_the_envs_are_clipped():
    chunk, notes = model(ActionSpace((2,), (0, None), (10, None)), bias=0.3).act(ZEROS, KEYS)
    sample, normal = notes["action"][:, 0], stats.norm(0.3, np.exp(-0.5))
    assert stats.kstest(sample.ravel(), normal.cdf).pvalue > 1e-3
    np.testing.assert_allclose(notes["log_prob"][:, 0], normal.logpdf(sample).sum(1), atol=1e-4)
    np.testing.assert_allclose(chunk[0, :, 0], np.clip(5 + 5 * sample[:, 0], 0, 10), atol=1e-5)
    np.testing.assert_array_equal(chunk[0, :, 1], sample[:, 1])


def test_categorical_samples_follow_their_log_probability():
    space, chances = ActionSpace((), (-1,), (1,), True), np.array([0.2, 0.7, 0.1])
    chunk, notes = model(space, bias=np.log(chances)).act(ZEROS, KEYS)
    assert stats.chisquare(np.bincount(chunk[0] + 1), chances * len(KEYS)).pvalue > 1e-3
    np.testing.assert_allclose(np.exp(notes["log_prob"][:, 0]), chances[chunk[0] + 1], rtol=1e-5)
    assert not model(space, bias=np.log(chances), deterministic=True).act(ZEROS, KEYS)[0].any()


def test_a_rows_actions_do_not_depend_on_its_batch():
    actor = model(ActionSpace((2, 2), (-1,) * 4, (1,) * 4), horizon=3)
    states = np.random.default_rng(0).normal(size=(1500, 2)).astype(np.float32)
    whole, _ = actor.act({STATE: states}, KEYS[:1500])
    assert whole.shape == (3, 1500, 2, 2)
    for rows in (slice(0, 1), slice(700, 705), slice(1400, 1500)):
        np.testing.assert_allclose(
            actor.act({STATE: states[rows]}, KEYS[rows])[0], whole[:, rows], atol=1e-6
        )


def test_every_image_and_state_reaches_the_actions():
    images = {"a": (20, 30, 3), "b": (20, 30, 1), "large": (150, 40, 3)}
    actor = model(
        ActionSpace.assumed(2, False), deterministic=True, inputs=Inputs({"x": 2}, images)
    )
    inputs = {f"image/{key}": np.zeros((5, *shape), np.uint8) for key, shape in images.items()}
    inputs[STATE] = np.zeros((5, 2), np.float32)
    for row, array in enumerate(inputs.values(), 1):
        array[row] = 200
    assert len(np.unique(actor.act(inputs, KEYS[:5])[0][0], axis=0)) == 5


@pytest.mark.parametrize(
    ("space", "least", "most"),
    [
        (ActionSpace((), (2,), (4,), True), 2, 4),
        (ActionSpace((1,), (-3,), (5,)), -3, 5),
        (ActionSpace((1,), (None,), (None,)), -1, 1),
        (ActionSpace((1,), (7,), (None,)), 7, 9),
    ],
)
def test_random_actions_fill_their_bounds(space, least, most):
    chunk, _ = RandomActor(space, 4).act({}, KEYS)
    assert chunk.shape == (4, len(KEYS), *space.shape)
    assert least <= chunk.min() < least + 0.01 and most - 0.01 < chunk.max() <= most

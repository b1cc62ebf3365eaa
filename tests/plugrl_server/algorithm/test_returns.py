import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugrl_server.algorithm.returns import advantages, link_rows

estimate = jax.jit(advantages)


def gae(slot, reward, value, next_value, terminated, truncated, gamma, gae_lambda):
    terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
    _, after = link_rows(np.array(slot), terminated | truncated)
    columns = np.array([reward, value, next_value], np.float32)
    return estimate(*columns, terminated, after, gamma, gae_lambda)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # With no ending the deltas are 1 + 0.5 * (4, 8, 16) - (2, 4, 6) = (1, 1, 3).
        (False, False, [1 + 0.25 * 1.75, 1 + 0.25 * 3, 3]),
        (False, True, [1 + 0.25 * 1, 1, 3]),
        (True, False, [1 + 0.25 * -3, -3, 3]),
        (True, True, [1 + 0.25 * -3, -3, 3]),
    ],
)
def test_worked_endings_in_the_middle_row(terminated, truncated, expected):
    flags = [False, terminated, False], [False, truncated, False]
    result = gae([7, 7, 7], [1, 1, 1], [2, 4, 6], [4, 8, 16], *flags, 0.5, 0.5)
    np.testing.assert_allclose(result, expected)


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_interleaved_slots_equal_the_recurrence(seed, slots):
    rng, count = np.random.default_rng(seed), 200
    slot, (reward, value, next_value) = rng.integers(slots, size=count), rng.normal(size=(3, count))
    terminated, truncated = rng.random((2, count)) < rng.choice([0, 0.1])
    expected, later = np.zeros(count), np.zeros(slots)
    for i in reversed(range(count)):
        delta = reward[i] + 0.99 * (not terminated[i]) * next_value[i] - value[i]
        goes_on = not (terminated[i] or truncated[i])
        expected[i] = later[slot[i]] = delta + 0.99 * 0.95 * goes_on * later[slot[i]]
    result = gae(slot, reward, value, next_value, terminated, truncated, 0.99, 0.95)
    np.testing.assert_allclose(result, expected, atol=1e-4)

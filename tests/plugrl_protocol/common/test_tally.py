import numpy as np
import pytest
from scipy import stats

from plugrl_protocol.common.tally import Tally


@pytest.mark.parametrize("count", [2, 3, 10, 100, 100_000])
def test_parts_add_up_to_students_interval_of_the_whole(count):
    returns = np.random.default_rng(count).normal(1e6, 3, count)
    tally = Tally()
    for part in np.array_split(returns, 7):
        tally.add(Tally.of(part, np.full(len(part), 2), np.full(len(part), np.nan)))
    expected = stats.t.interval(0.95, count - 1, 0, stats.sem(returns))
    np.testing.assert_allclose(tally.return_interval() - returns.mean(), expected, rtol=1e-5)
    assert (tally.episodes, tally.mean_length) == (count, 2)
    assert tally.success_rate is tally.success_interval() is None


@pytest.mark.parametrize("last", [0, np.nan])
def test_nine_of_ten_has_wilsons_interval(last):
    tally = Tally.of(np.zeros(10), np.ones(10), np.array([1] * 9 + [last]))
    assert "success 90.0% (59.6% to 98.2%)" in str(tally)


def test_too_few_episodes_give_no_figure():
    assert Tally().mean_return is None
    assert Tally.of(*np.ones((3, 1))).return_interval() is None

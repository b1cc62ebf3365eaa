import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plugrl_env_client.runner.plan import Plan
from plugrl_protocol.seeds import EpisodeSeeds


@given(
    st.integers(0, 9),
    st.integers(1, 4),
    st.integers(1, 20_000),
    st.integers(1, 9000),
    st.sets(st.integers(0, 50)),
)
def test_a_plan_gives_each_id_that_is_not_done_once_with_its_own_seed(
    first, stride, count, bite, done
):
    plan = Plan(5, first, stride, count, np.array(list(done), np.int64))
    ids, seeds = np.hstack([plan.take(bite), plan.take(1), plan.take(count)])
    assert ids.tolist() == [
        i for i in range(first, first + count * stride, stride) if i not in done
    ]
    np.testing.assert_array_equal(seeds, EpisodeSeeds(5)(ids))
    assert not len(plan.take(1)[0])


def test_an_open_plan_goes_on_past_what_is_done():
    assert Plan(0, 1, 2, None, np.array([1, 6])).take(3)[0].tolist() == [7, 9, 11]

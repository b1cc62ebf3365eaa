import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plugrl_env_client.runner.plan import InOrder, Remaining, TaskPlan
from plugrl_protocol.seeds import EpisodeSeeds


def remaining(first, stride, *done):
    left = Remaining(first, stride)
    for episode in done:
        left.strike(np.array([episode]))
    return left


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
    plan = InOrder(5, remaining(first, stride, *done), count)
    ids, seeds = np.hstack([plan.take(np.arange(n)) for n in (bite, 1, count)])
    assert ids.tolist() == [
        i for i in range(first, first + count * stride, stride) if i not in done
    ]
    np.testing.assert_array_equal(seeds, EpisodeSeeds(5)(ids))
    assert not len(plan.take(np.arange(1))[0])


def test_an_open_plan_goes_on_past_what_is_done():
    assert InOrder(0, remaining(1, 2, 1, 5, 6), None).take(np.arange(3))[0].tolist() == [7, 9, 11]


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 500), st.randoms())
def test_a_task_plan_gives_the_same_episodes_with_few_changes_of_task(stride, slots, count, random):
    plan = TaskPlan(InOrder(5, remaining(0, stride), count), 10, slots)
    played = [[] for _ in range(slots)]
    while len((taken := plan.take(np.array([slot := random.randrange(slots)])))[0]):
        np.testing.assert_array_equal(taken[1], EpisodeSeeds(5)(taken[0]))
        played[slot].append(int(taken[0][0]))
    assert sorted(i for ids in played for i in ids) == list(range(0, count * stride, stride))
    for ids in played:
        tasks = [task for task, _ in itertools.groupby(i % 10 for i in ids)]
        assert len(tasks) == len(set(tasks))

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plugrl_protocol.spaces import ActionSpace, Announcement
from plugrl_server.algorithm.base import Transitions
from plugrl_server.serving.buffer import Buffer, RosterBuffer


def numbered(start, count):
    ids = np.arange(start, start + count)
    return Transitions({"x": ids}, {}, ids, {"x": ids}, ids, ids, ids, ids)


@given(st.integers(1, 20), st.lists(st.integers(1, 30), min_size=1))
def test_surplus_opens_the_next_batch(size, arrivals):
    buffer, sent, taken = Buffer(), 0, []
    buffer.expect(size)
    for count in arrivals:
        buffer.add((count, 0), numbered(sent, count))
        sent += count
        while buffer.is_full:
            assert not buffer.wants((0, 0))
            batch = buffer.take()
            assert len(batch) == size
            taken += batch.observation["x"].tolist()
            buffer.expect(size)
    assert taken == list(range(sent - sent % size))


@given(st.integers(1, 40), st.randoms())
def test_a_roster_gives_the_same_batches_in_any_order_of_arrival(size, random):
    sizes = {(0, 0): 3, (0, 1): 2, (1, 0): 4}

    def batches(choose):
        buffer, sent = RosterBuffer(2), dict.fromkeys(sizes, 0)
        buffer.expect(size)
        for process, groups in (1, (4,)), (0, (3, 2)):
            buffer.admit(Announcement("", ActionSpace.assumed(1, False), groups, process))
        for _ in range(4):
            while not buffer.is_full:
                source = choose([source for source in sizes if buffer.wants(source)])
                buffer.add(source, numbered(1000 * sizes[source] + sent[source], sizes[source]))
                sent[source] += sizes[source]
            yield buffer.take().slot.tolist(), dict(sent)
            buffer.expect(size)

    expected = list(batches(min))
    assert list(batches(random.choice)) == expected
    assert all(len(slots) == size for slots, _ in expected)

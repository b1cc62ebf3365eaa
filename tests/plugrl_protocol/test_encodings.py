"""The plain and the packed encoding carry the same messages."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugrl_protocol import packed, plain
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import EPISODES, Action, Assignment, Endings, Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, Rows


def observation(rng, count):
    images = {"a/b": rng.integers(256, size=(count, 3, 2, 1), dtype=np.uint8)}
    text = [None, "same", [f"拿{i}" for i in range(count)]][rng.integers(3)]
    return Observation(images, {"x": rng.normal(size=(count, 4))[:, ::2]}, text)


def step(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 6)
    rows = Rows.of(rng.permutation(6)[:count] if seed % 2 else np.arange(count) + 3)
    ended = np.flatnonzero(rng.random(count) < 0.4)
    k, step_ids = len(ended), rng.integers(9, size=count)
    terminated = rng.random(k) < 0.5
    results = rng.normal(size=k), rng.integers(1, 99, size=k), rng.choice([0, 1, np.nan], k)
    endings = Endings(ended, terminated, ~terminated | (rng.random(k) < 0.5), *results)
    steps = rng.integers(1, 4, size=count) if seed % 3 else 2
    feedback = Feedback(
        rows,
        observation(rng, count),
        rng.normal(size=count),
        steps,
        endings if k else None,
        step_ids,
        1,
    )
    fresh = Fresh(ended, observation(rng, k), step_ids[ended], rng.integers(2**32, size=k))
    return feedback, Infer(rows, fresh if k else None, step_ids, 1)


def content(feedback, infer):
    def seen(observation, count):
        return observation.images, observation.states, observation.texts(count)

    count, new = feedback.rows.count, infer.fresh
    return [
        (feedback.group, feedback.rows.ids, feedback.rewards, np.full(count, feedback.steps)),
        seen(feedback.observation, count),
        feedback.endings and feedback.endings.columns(),
        (infer.group, infer.rows.ids),
        new and (new.positions, new.step_ids, new.seeds, seen(new.observation, len(new.seeds))),
    ]


@given(st.integers(0, 10**6))
def test_both_encodings_give_back_what_was_sent(seed):
    sent = step(seed)
    frame = packed.encode_step(*sent)
    assert frame.startswith(packed.STEP_PREFIX) and unpack(frame)["message_type"] == "step"
    np.testing.assert_equal(content(*packed.decode_step(frame)), content(*sent))
    received = map(plain.decode_request, plain.encode_step(*sent, {EPISODES}))
    np.testing.assert_equal(content(*received), content(*sent))


def test_no_key_is_sent_that_was_not_offered():
    feedback, infer = step(3)
    feedback.group = infer.group = 0
    for frame in plain.encode_step(feedback, infer, set()):
        assert set(unpack(frame)) - {"reuse"} == {"message_type", "data", "env_indices", "step_ids"}


def test_actions_survive():
    chunk, rows = np.arange(12, dtype=np.float32).reshape(2, 2, 3), Rows.of(np.array([4, 1]))
    assignment = Assignment(np.array([0]), np.array([7]), np.array([99]))
    action = plain.decode_action(plain.encode_action(Action(chunk, 2, rows, assignment)))
    np.testing.assert_equal((action.chunk, action.group, action.rows.ids), (chunk, 2, [4, 1]))
    assert (action.assignment.episode_ids, action.assignment.seeds) == (7, 99)
    frame = packed.encode_action(chunk, 2)
    assert frame.startswith(packed.CHUNK_PREFIX)
    np.testing.assert_equal(packed.decode_action(frame).chunk, chunk)


@settings(max_examples=1500)
@given(
    st.integers(0, 20),
    st.integers(0, 2),
    st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=3),
)
def test_damage_raises_nothing_but_a_protocol_error(seed, which, changes):
    frames = [packed.encode_step(*step(seed)), *plain.encode_step(*step(seed), {EPISODES})]
    frame = bytearray(frames[which])
    for place, value in changes:
        frame[int(place * len(frame))] = value
    with contextlib.suppress(ProtocolError), np.errstate(all="ignore"):
        assert (plain.decode_request if which else packed.decode_step)(bytes(frame))
    with pytest.raises(ProtocolError):
        (plain.decode_request if which else packed.decode_step)(frames[which][:-1])


@pytest.mark.parametrize("indices", [[0, 0], [1, 0, 1], [-1], [3, -1], [MAX_ENVS], [0.5], [[0]]])
def test_bad_env_indices_are_refused(indices):
    message = unpack(plain.encode_step(None, step(0)[1], set())[0])
    with pytest.raises(ProtocolError, match=r"env.ind"):
        plain.decode_request(pack(message | {"env_indices": np.array(indices)}))

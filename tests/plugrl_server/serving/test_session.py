"""Transitions are begun when a group acts, and must hold however the feedback is then cut."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plugrl_protocol.messages import Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows
from plugrl_server.policy.base import STATE, Actor, Inputs
from plugrl_server.serving.episodes import Episodes
from plugrl_server.serving.session import Session

ENVS, GROUPS, HORIZON = 3, 3, 2


class Stated(Actor):
    inputs, horizon, row_bytes = Inputs({"obs": 1}), HORIZON, 16


@given(st.randoms())
def test_any_group_may_report_any_rows_in_any_order(random):
    clock, running, stepping, session = np.arange(ENVS) * 1000.0, set(), set(), None

    def some(envs):
        return Rows.of(np.array(random.sample(sorted(envs), random.randint(1, len(envs)))))

    def seen(rows):
        return Observation({}, {"obs": clock[rows.ids, None]})

    for _ in range(40):
        group, free = random.randrange(GROUPS), set(range(ENVS)) - running
        if group not in stepping and free:
            rows = some(free)
            places = np.arange(rows.count)
            infer = Infer(rows, Fresh(places, seen(rows), places, places), None, group)
            session = session or Session(0, infer, Stated(), Episodes(0), True, 2**20)
            session.infer(infer)
            session.acted(group, rows, {"action": -clock[rows.ids]})
            running, stepping = running | set(rows.ids), stepping | {group}
        elif group in stepping:
            rows = some(running) if running and random.random() < 0.9 else Rows.span(0, 0)
            before, steps = clock[rows.ids], random.randint(1, HORIZON)
            clock[rows.ids] += steps
            _, made = session.feedback(Feedback(rows, seen(rows), before, steps, group=group))
            running, stepping = running - set(rows.ids), stepping - {group}
            if rows.count:
                np.testing.assert_array_equal(made.slot, rows.ids)
                np.testing.assert_array_equal(made.observation[STATE][:, 0], before)
                np.testing.assert_array_equal(made.notes["action"], -made.reward)
                np.testing.assert_array_equal(
                    made.next_observation[STATE][:, 0] - made.steps, before
                )

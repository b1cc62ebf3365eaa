"""One connection's envs: turns their ragged exchange into finished transitions."""

from collections.abc import Callable

import numpy as np

from plugrl_protocol.conversation import Conversation
from plugrl_protocol.errors import ProtocolError, Refusal
from plugrl_protocol.messages import ASSIGN, Assignment, Endings, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, NO_ROWS, Rows, all_of, any_of, grown
from plugrl_protocol.seeds import KEY_STRIDE, noise_keys
from plugrl_server.algorithm.base import Transitions
from plugrl_server.policy.base import ENV, START, STATE, TICKET, Actor, Arrays
from plugrl_server.serving.episodes import Episodes, OwnSums

_FLOAT32 = np.dtype(np.float32)
_UNKNOWN = np.zeros(0, np.float32)
_BOOKKEEPING_BYTES = 32
_LARGEST = np.array(1e15, np.float32)


def _require_moderate(values: np.ndarray, kind: str) -> None:
    """The square of more would overflow, and cost every client the update that it is in."""
    if not all_of(np.abs(values) <= _LARGEST):
        problem = f"is beyond {_LARGEST:.0e} in size, which is too large to learn from"
        is_finite = all_of(np.isfinite(values))
        raise Refusal(f"A {kind} {problem if is_finite else 'is not finite as float32'}")


class Session:
    """Keeps, for each slot, the observation that it stands at and what the policy noted there."""

    def __init__(
        self,
        number: int,
        first: Infer,
        actor: Actor,
        episodes: Episodes,
        collects: bool,
        most_bytes: int,
    ) -> None:
        self.actor, self.conversation, self._most_bytes = actor, Conversation(), most_bytes
        self.process_id = first.announcement.process_id if first.announcement else 0
        self._first_slot, self._episodes, self._collects = number * MAX_ENVS, episodes, collects
        self._observations: Arrays = {}
        self._notes: Arrays = {}
        self._begun: dict[int, tuple[bytes, Transitions]] = {}
        """The slots that each group is stepping, and their unfinished transitions."""
        self._keys = np.zeros(0, np.uint32)
        self._is_new = np.zeros(0, bool)
        self._idle: dict[int, np.ndarray] = {}
        self._tickets = np.zeros(0, np.int64)
        """One more than the ticket of the slot's episode, or 0 if it has none."""
        # A client that sends episode details also reports how each episode went.
        self._own_sums = None if first.fresh and first.fresh.seeds is not None else OwnSums()
        self.on_growth: Callable[[], None] = lambda: None

    @property
    def held_bytes(self) -> int:
        return len(self._keys) * (self.actor.row_bytes + _BOOKKEEPING_BYTES) * (1 + self._collects)

    @property
    def is_stepping(self) -> bool:
        """Whether the client owes a message, as it does once it has an episode to start."""
        talk = self.conversation
        return talk.is_stepping or any_of((self._tickets > 0) & ~talk.in_episode)

    @property
    def has_tickets(self) -> bool:
        return bool(self._tickets.any())

    def infer(self, infer: Infer) -> None:
        started = self.conversation.infer(infer)
        if (slots := self.conversation.slots) > len(self._keys):
            # A small message can name a high env index, or ask for many large actions.
            if (size := slots * self.actor.row_bytes) > self._most_bytes:
                raise Refusal(
                    f"{slots:,} envs need {size >> 20:,} MiB, over the limit of "
                    f"{self._most_bytes >> 20:,} set by the server's --max-message-mib"
                )
            self._keys, self._tickets = grown(self._keys, slots), grown(self._tickets, slots)
            self.on_growth()
            self._is_new = grown(self._is_new, slots)
        if infer.idle is not None and self._episodes.assigns:
            self._idle[infer.group] = infer.idle.ids
        if (fresh := infer.fresh) is None:
            return
        assert started is not None
        if self.actor.knows_rows:
            self._is_new[started] = True
        sent = infer.rows.ids[fresh.positions]
        self._store(self._observations, sent, self._select(fresh.observation))
        if fresh.seeds is not None:
            self._keys[sent] = noise_keys(fresh.seeds, fresh.step_ids)
        elif len(started):
            self._keys[started] = self._episodes.draw_seeds(len(started))
        if self._own_sums is not None:
            self._own_sums.start(slots, started, midway=sent[fresh.step_ids > 0])
        if self._episodes.limit is not None:
            self._count(started)

    def _select(self, observation: Observation) -> Arrays:
        seen = self.actor.inputs.select(observation)
        if self._collects and STATE in seen:
            _require_moderate(seen[STATE], "state")
        return seen

    def _count(self, started: np.ndarray) -> None:
        if not self._episodes.assigns:
            tickets = self._episodes.take_tickets(len(started))
            self._tickets[started[: len(tickets)]] = tickets + 1
        elif not self._tickets[started].all():
            raise Refusal(
                "This server assigns the episodes: use a client that supports "
                f"{ASSIGN}, and start it without a count of them"
            )

    def assign(self, group: int) -> Assignment | None:
        """Episodes for the slots that the group last called idle."""
        if self._episodes.are_all_taken or not len(idle := self._idle.get(group, NO_ROWS.ids)):
            return None
        free = idle[self._tickets[idle] == 0]
        if not len(ids := self._episodes.take_tickets(len(free))):
            return None
        self._tickets[free[: len(ids)]] = ids + 1
        return Assignment(free[: len(ids)], ids, self._episodes.seeds_for(ids))

    def inputs(self, rows: Rows) -> tuple[Arrays, np.ndarray]:
        """What the policy needs to act for `rows`."""
        at = rows.at
        inputs = {name: table[at] for name, table in self._observations.items()}
        if self.actor.knows_rows:
            inputs[ENV] = rows.ids + self._first_slot
            inputs[START], self._is_new[at] = self._is_new[at].copy(), False
        if self.actor.knows_tickets:
            inputs[TICKET] = self._tickets[at] - 1
        return inputs, self._keys[at]

    def acted(self, group: int, rows: Rows, notes: Arrays) -> None:
        self.conversation.action(group, rows)
        if notes:
            self._store(self._notes, rows.at, notes)
        self._keys[rows.at] += KEY_STRIDE
        if self._collects and rows.count:  # Now, while the envs step, nobody waits for this.
            self._begun[group] = rows.ids.tobytes(), self._begin(rows)

    def _begin(self, rows: Rows) -> Transitions:
        """What is known before feedback, as if every chunk ran whole and ended nothing."""
        observation, notes = (
            {name: table.take(rows.ids, 0) for name, table in tables.items()}
            for tables in (self._observations, self._notes)
        )
        steps, never = np.full(rows.count, self.actor.horizon, np.int32), np.zeros(rows.count, bool)
        slot = rows.ids + self._first_slot
        return Transitions(observation, notes, _UNKNOWN, {}, never, never, steps, slot)

    def feedback(self, feedback: Feedback) -> tuple[int, Transitions | None]:
        """Returns the env steps that ran, and the transitions if an algorithm takes them."""
        self.conversation.feedback(feedback)
        rows, horizon = feedback.rows, self.actor.horizon
        if not rows.count:
            return 0, None
        seen = self._select(feedback.observation)
        rewards = feedback.rewards.astype(_FLOAT32)
        if self._collects or not all_of(np.isfinite(rewards)):
            _require_moderate(rewards, "reward")
        steps = horizon if feedback.steps is None else feedback.steps
        if isinstance(steps, int):
            fewest, most, env_steps = steps, steps, steps * rows.count
        else:
            fewest, most, env_steps = steps.min(), steps.max(), int(steps.sum())
        if fewest < 1 or most > horizon:
            raise ProtocolError(f"a chunk must run from 1 to {horizon} steps")
        transitions = None
        if self._collects:
            slots, transitions = self._begun.pop(feedback.group, (None, None))
            if transitions is None or slots != rows.ids.tobytes():
                self._begun.clear()  # These rows may be among any group's.
                transitions = self._begin(rows)
            transitions.reward, transitions.next_observation = rewards, seen
            if feedback.endings is not None:
                transitions.terminated, transitions.truncated = feedback.flags()
            if fewest < horizon:
                transitions.steps[:] = steps
        self._store(self._observations, rows.at, seen)
        if self._own_sums is not None:
            self._own_sums.add(feedback, horizon)
        if feedback.endings is not None:
            self._end(feedback.endings, rows.ids[feedback.endings.positions])
        return env_steps, transitions

    def _end(self, endings: Endings, slots: np.ndarray) -> None:
        if self._own_sums is not None:
            self._own_sums.fill_in(endings, slots)
        results: tuple[np.ndarray, ...] = endings.returns, endings.lengths, endings.success
        if self._episodes.limit is not None:
            counted = self._tickets[slots] > 0
            self._tickets[slots] = 0
            results = tuple(column[counted] for column in results)
        self._episodes.add(results, knows_failure=self._own_sums is None)

    def close(self) -> None:
        self._episodes.return_tickets(self._tickets[self._tickets > 0] - 1)
        self.actor.forget(np.arange(self.conversation.slots) + self._first_slot)

    def _store(self, tables: Arrays, at: slice | np.ndarray, values: Arrays) -> None:
        slots = self.conversation.slots
        for name, value in values.items():
            table = tables.get(name)
            if table is None or len(table) < slots:
                known = np.atleast_1d(value)[:0] if table is None else table
                table = tables[name] = grown(known, slots)
            table[at] = value

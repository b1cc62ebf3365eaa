"""Clients' envs as one batch that a trainer steps, in place of a policy that they ask."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_protocol import messages, plain
from plugrl_protocol.conversation import Conversation
from plugrl_protocol.errors import ProtocolError, Refusal
from plugrl_protocol.messages import Course, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace, Announcement
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.policy.base import Arrays
from plugrl_server.serving.host import TICK_S, Host, Peer, Request
from plugrl_server.serving.options import Limits

_FEATURES = [*messages.USUAL_FEATURES, messages.STEER]


@dataclass
class Outcome:
    """Of one step, by row. The last three are NaN but where an episode ended and they are known."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    lost: np.ndarray
    """The row's episode was cut short because its client left."""
    final: Arrays
    """Valid where an episode ended."""
    returns: np.ndarray
    lengths: np.ndarray
    success: np.ndarray


class Seat:
    """One connection. Its slot i, if it is in use, plays row `rows[i]`."""

    held_bytes = 0

    def __init__(self, peer: "Peer[Seat]", announced: Announcement) -> None:
        self.peer, self.groups, self.slots = (
            peer,
            len(announced.group_sizes),
            sum(announced.group_sizes),
        )
        self.conversation, self.rows = Conversation(), np.zeros(0, np.int64)
        self.requests: list[Request[Seat]] = []

    @property
    def is_waiting(self) -> bool:
        return len(self.requests) == self.groups


class RemoteRows(Host[Seat]):
    """Row r plays the episodes r, r + count and so on, whichever client has it.

    `on_wait` gets the seconds waited so far, and the count of rows without a client. It may raise.
    """

    def __init__(
        self,
        board: Switchboard,
        limits: Limits,
        count: int,
        keys: tuple[str, ...] | None,
        on_wait: Callable[[float, int], None],
    ) -> None:
        self._count, self._keys, self._on_wait, self._id = (
            count,
            keys,
            on_wait,
            secrets.token_hex(8),
        )
        self._seats: list[Seat] = []
        self._vacant = np.ones(count, bool)
        self._next_ids, self._seed = np.arange(count), secrets.randbelow(2**31)
        self._outcome: Outcome | None = None
        self.action_space: ActionSpace | None = None
        self.observations: Arrays = {}
        super().__init__(board, limits)

    def wait_for_spaces(self) -> None:
        self._wait(lambda: self.action_space is not None, fills=False)

    def reset(self, seed: int | None) -> None:
        self._outcome = None
        self._wait(self._are_all_waiting, fills=False)
        if seed is not None:
            self._next_ids, self._seed = np.arange(self._count), seed
        self._vacant[:] = True
        for seat in self._seats:
            seat.rows = seat.rows[:0]
        self._wait(self._is_ready)

    def send(self, actions: np.ndarray) -> None:
        count = self._count
        final = {key: np.empty_like(x) for key, x in self.observations.items()}
        flags, unknown = np.zeros((3, count), bool), np.full((3, count), np.nan)
        self._outcome = Outcome(np.zeros(count), flags[0], flags[1], flags[2], final, *unknown)
        for seat in self._seats:
            if len(seat.rows):
                for request in seat.requests:
                    self._send(request, actions[seat.rows[request.rows.at]][None])
                    seat.conversation.action(request.group, request.rows)
                seat.requests.clear()

    def receive(self) -> Outcome:
        self._wait(self._is_ready)
        outcome, self._outcome = self._outcome, None
        assert outcome is not None
        return outcome

    def _is_ready(self) -> bool:
        return not self._vacant.any() and self._are_all_waiting()

    def _are_all_waiting(self) -> bool:
        return all(seat.is_waiting for seat in self._seats if len(seat.rows))

    def _wait(self, is_over: Callable[[], bool], fills: bool = True) -> None:
        began = time.monotonic()
        while not is_over():
            for seat in self._seats if fills and self._vacant.any() else ():
                if seat.is_waiting and not len(seat.rows):
                    self._steer(seat, self._vacant.nonzero()[0][: seat.slots])
            self._listen(TICK_S)
            self._on_wait(self._now - began, int(self._vacant.sum()))

    def _steer(self, seat: Seat, rows: np.ndarray) -> None:
        if len(rows):
            seat.rows, seat.conversation, self._vacant[rows] = rows, Conversation(), False
            seat.requests.clear()
            course = Course(np.arange(len(rows)), self._next_ids[rows], self._count, self._seed)
            self._next_ids[rows] += self._count
            self._board.send(seat.peer.channel, [plain.encode_course(course)])

    def _metadata(self) -> dict[str, Any]:
        about = {
            "protocol_version": messages.PROTOCOL_VERSION,
            "server": "plugrl",
            "action_horizon": 1,
        }
        return about | {
            "algorithm": "remote",
            "training": True,
            "run_id": self._id,
            "features": _FEATURES,
        }

    def _take_infer(self, peer: Peer[Seat], infer: Infer, is_packed: bool) -> None:
        if peer.session is None:
            peer.session = self._admit(peer, infer)
        seat = peer.session
        if infer.announcement:
            seat.groups = len(infer.announcement.group_sizes)
        if infer.rows.end > (len(seat.rows) or seat.slots) or not infer.rows.count:
            raise ProtocolError("infer names an env that is not in use")
        seat.conversation.infer(infer)
        if infer.fresh is not None and len(seat.rows):
            rows = seat.rows[infer.rows.ids[infer.fresh.positions]]
            self._put(self.observations, rows, infer.fresh.observation)
        seat.requests.append(Request(peer, seat, infer.group, infer.rows, None, is_packed))

    def _admit(self, peer: Peer[Seat], infer: Infer) -> Seat:
        if (announced := infer.announcement) is None or infer.fresh is None:
            raise Refusal(f"This server needs a client with the {messages.STEER} extension")
        sample = infer.fresh.observation
        if self.action_space is None:
            parts = self._parts(sample)
            self.observations = {
                k: np.zeros((self._count, *x.shape[1:]), x.dtype) for k, x in parts.items()
            }
            self.action_space = announced.action_space
        if announced.action_space != self.action_space:
            raise Refusal(f"The trainer gives {self.action_space}, not {announced.action_space}")
        self._parts(sample)
        self._seats.append(seat := Seat(peer, announced))
        return seat

    def _parts(self, observation: Observation) -> Arrays:
        offered = observation.images | observation.states
        keys = self.observations or self._keys or offered
        if not keys or any(key not in offered for key in keys):
            raise Refusal(f"The trainer needs {list(keys)}, but the env has {list(offered)}")
        for key, table in self.observations.items():
            if (shape := offered[key].shape[1:]) != table.shape[1:]:
                raise Refusal(f"The trainer needs {key!r} of shape {table.shape[1:]}, not {shape}")
        return {key: offered[key] for key in keys}

    def _put(self, tables: Arrays, rows: np.ndarray, observation: Observation) -> None:
        parts = self._parts(observation)
        if not all(np.isfinite(x).all() for x in parts.values() if x.dtype.kind == "f"):
            raise Refusal("An observation is not finite")
        for key, x in parts.items():
            tables[key][rows] = x

    def _take_feedback(self, session: Seat, feedback: Feedback) -> None:
        session.conversation.feedback(feedback)
        if not np.isfinite(feedback.rewards).all():
            raise Refusal("A reward is not finite")
        rows, outcome, ends = session.rows[feedback.rows.at], self._outcome, feedback.endings
        self._put(self.observations, rows, feedback.observation)
        if ends is not None:
            self._next_ids[rows[ends.positions]] += self._count
        if outcome is not None:
            outcome.rewards[rows] = feedback.rewards
            if ends is not None:
                ended = self._keep_final(outcome, rows[ends.positions])
                outcome.terminated[ended], outcome.truncated[ended] = (
                    ends.terminated,
                    ends.truncated,
                )
                outcome.returns[ended], outcome.lengths[ended] = ends.returns, ends.lengths
                outcome.success[ended] = ends.success

    def _keep_final(self, outcome: Outcome, rows: np.ndarray) -> np.ndarray:
        for key, table in self.observations.items():
            outcome.final[key][rows] = table[rows]
        return rows

    def _leave(self, session: Seat) -> None:
        self._seats.remove(session)
        self._vacant[session.rows] = True
        if (outcome := self._outcome) is not None:
            rows = session.rows[~(outcome.terminated | outcome.truncated)[session.rows]]
            outcome.truncated[rows] = outcome.lost[self._keep_final(outcome, rows)] = True

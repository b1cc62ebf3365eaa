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
from plugrl_protocol.messages import Assignment, Course, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.seeds import EpisodeSeeds
from plugrl_protocol.spaces import ActionSpace, Announcement
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.policy.base import Arrays
from plugrl_server.serving.host import TICK_S, Host, Peer, Request
from plugrl_server.serving.options import Limits

_FEATURES = [*messages.USUAL_FEATURES, messages.LASTING_IDLE, messages.STEER]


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

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


class Seat:
    """One connection. Its slot i, if it is in use, plays row `rows[i]`."""

    held_bytes = 0

    def __init__(self, peer: "Peer[Seat]", announced: Announcement) -> None:
        self.peer, self.process_id = peer, announced.process_id
        self.groups, self.slots = len(announced.group_sizes), sum(announced.group_sizes)
        self.conversation, self.rows = Conversation(), np.zeros(0, np.int64)
        self.requests: list[Request[Seat]] = []

    @property
    def is_waiting(self) -> bool:
        return len(self.requests) >= self.groups

    def idle_in(self, request: "Request[Seat]") -> np.ndarray:
        """The slots in use that it calls idle."""
        idle = self.rows[:0] if request.idle is None else request.idle.ids
        return idle[idle < len(self.rows)]


class RemoteRows(Host[Seat]):
    """Row r plays the episodes r, r + count and so on, whichever client has it.

    With `rests`, a row spends the step after an episode's end on starting the next.
    `on_wait` gets the seconds waited so far, and the count of rows without a client. It may raise.
    """

    def __init__(
        self,
        board: Switchboard,
        limits: Limits,
        count: int,
        keys: tuple[str, ...],
        rests: bool,
        on_wait: Callable[[float, int], None],
        is_private: bool,
    ) -> None:
        self._count, self._keys, self._rests, self._on_wait = count, keys, rests, on_wait
        self._id = secrets.token_hex(8)
        self._seats: list[Seat] = []
        self._vacant = np.zeros(count, bool)
        """The rows that need a client before the present call can end."""
        self._left = np.zeros(count, bool)
        """Those that need one only for the next step."""
        self._start_over(secrets.randbelow(2**31))
        self._outcome: Outcome | None = None
        self.action_space: ActionSpace | None = None
        self.observations: Arrays = {}
        super().__init__(board, limits, is_private)

    def wait_for_spaces(self) -> None:
        self._wait(lambda: self.action_space is not None, fills=False)

    def reset(self, seed: int | None) -> None:
        self._outcome = None
        self._wait(self._has_enough, fills=False)
        if seed is not None:
            self._start_over(seed)
        self._vacant[:], self._left[:] = True, False
        self._seats.sort(key=lambda seat: seat.process_id)  # They connect in any order.
        for seat in self._seats:
            seat.rows = seat.rows[:0]
        self._wait(self._is_ready)

    def send(self, actions: np.ndarray) -> None:
        count = self._count
        final = {key: np.empty_like(x) for key, x in self.observations.items()}
        flags, unknown = np.zeros((3, count), bool), np.full((3, count), np.nan)
        self._outcome = Outcome(np.zeros(count), flags[0], flags[1], flags[2], final, *unknown)
        self._vacant, self._left = self._left, self._vacant
        for seat in self._in_use():
            for request in seat.requests:
                if request.idle is not None and len(idle := seat.idle_in(request)):
                    ids = self._take_ids(seat.rows[idle])
                    request.assignment = Assignment(idle, ids, self._seeds_of(ids))
                self._send(request, actions[seat.rows[request.rows.at]][None])
                seat.conversation.action(request.group, request.rows)
            seat.requests.clear()

    def receive(self) -> Outcome:
        self._wait(self._is_ready)
        outcome, self._outcome = self._outcome, None
        assert outcome is not None
        return outcome

    def _start_over(self, seed: int) -> None:
        self._next_ids, self._seed = np.arange(self._count), seed
        self._seeds_of = EpisodeSeeds(seed)

    def _take_ids(self, rows: np.ndarray) -> np.ndarray:
        ids = self._next_ids[rows]
        self._next_ids[rows] += self._count
        return ids

    def _in_use(self) -> list[Seat]:
        return [seat for seat in self._seats if len(seat.rows)]

    def _lacking(self) -> int:
        return max(self._count - sum(seat.slots for seat in self._seats), 0)

    def _are_all_waiting(self) -> bool:
        return all(seat.is_waiting for seat in self._in_use())

    def _has_enough(self) -> bool:
        offered = sum(seat.slots for seat in self._seats if seat.is_waiting)
        return offered >= self._count and self._are_all_waiting()

    def _is_ready(self) -> bool:
        return self._are_all_waiting() and not self._vacant.any()

    def _wait(self, is_over: Callable[[], bool], fills: bool = True) -> None:
        began = time.monotonic()
        while not is_over():
            if fills and self._vacant.any():
                self._fill()
            if (waited := time.monotonic() - began) > TICK_S:
                self._on_wait(waited, int(self._vacant.sum()) if fills else self._lacking())
            self._listen(TICK_S)

    def _fill(self) -> None:
        """Give the vacant rows to clients that have none."""
        for seat in self._seats:
            rows = self._vacant.nonzero()[0][: seat.slots]
            if seat.is_waiting and len(rows) and not len(seat.rows):
                seat.rows, seat.conversation, self._vacant[rows] = rows, Conversation(), False
                seat.requests.clear()
                stride = 0 if self._rests else self._count
                course = Course(np.arange(len(rows)), self._take_ids(rows), stride, self._seed)
                self._board.send(seat.peer.channel, [plain.encode_course(course)])

    def _metadata(self) -> dict[str, Any]:
        return {
            "protocol_version": messages.PROTOCOL_VERSION,
            "server": "plugrl",
            "action_horizon": 1,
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
        if infer.rows.end > (len(seat.rows) or seat.slots) or infer.group >= seat.groups:
            raise ProtocolError("infer names an env or a group that is not in use")
        seat.conversation.infer(infer)
        if infer.fresh is not None and len(seat.rows):
            self._put(seat.rows[infer.rows.ids[infer.fresh.positions]], infer.fresh.observation)
        seat.requests.append(Request(peer, seat, infer.group, infer.rows, infer.idle, is_packed))
        if seat.is_waiting and len(seat.rows):
            named = sum(x.rows.count + self._rests * len(seat.idle_in(x)) for x in seat.requests)
            if named != len(seat.rows):
                raise ProtocolError("its requests must name each env of its course once")

    def _admit(self, peer: Peer[Seat], infer: Infer) -> Seat:
        if (announced := infer.announcement) is None or infer.fresh is None:
            raise Refusal(f"This server needs a client with the {messages.STEER} extension")
        if self.action_space not in (None, announced.action_space):
            raise Refusal(f"The trainer gives {self.action_space}, not {announced.action_space}")
        parts = self._parts(infer.fresh.observation)
        if self.action_space is None:
            self.action_space = announced.action_space
            self.observations = {
                key: np.zeros((self._count, *x.shape[1:]), x.dtype) for key, x in parts.items()
            }
        self._seats.append(seat := Seat(peer, announced))
        return seat

    def _parts(self, observation: Observation) -> Arrays:
        offered = observation.images | observation.states
        if len(offered) < len(observation.images) + len(observation.states):
            raise Refusal(
                "An image and a state share a name, so the trainer cannot tell them apart"
            )
        keys = self.observations or self._keys or offered
        if not keys or any(key not in offered for key in keys):
            needed = list(keys) or "a state or an image"
            raise Refusal(f"The trainer needs {needed}, but the env has {list(offered)}")
        for key, table in self.observations.items():
            x = offered[key]
            if x.shape[1:] != table.shape[1:] or not np.can_cast(x.dtype, table.dtype, "same_kind"):
                raise Refusal(
                    f"The trainer needs {key!r} as {table.dtype} of shape {table.shape[1:]}, "
                    f"not {x.dtype} of shape {x.shape[1:]}"
                )
        return {key: offered[key] for key in keys}

    def _put(self, rows: np.ndarray, observation: Observation) -> None:
        parts = self._parts(observation)
        if not all(np.isfinite(x).all() for x in parts.values() if x.dtype.kind == "f"):
            raise Refusal("An observation is not finite")
        for key, x in parts.items():
            self.observations[key][rows] = x

    def _take_feedback(self, session: Seat, feedback: Feedback) -> None:
        session.conversation.feedback(feedback)
        if not np.isfinite(feedback.rewards).all():
            raise Refusal("A reward is not finite")
        rows, outcome, ends = session.rows[feedback.rows.at], self._outcome, feedback.endings
        self._put(rows, feedback.observation)
        if outcome is not None:
            outcome.rewards[rows] = feedback.rewards
        if ends is None:
            return
        ended = rows[ends.positions]
        if not self._rests:
            self._take_ids(ended)  # The client has gone on to these by itself.
        if outcome is not None:
            self._keep_final(outcome, ended)
            outcome.terminated[ended], outcome.truncated[ended] = ends.terminated, ends.truncated
            outcome.returns[ended], outcome.lengths[ended] = ends.returns, ends.lengths
            outcome.success[ended] = ends.success

    def _keep_final(self, outcome: Outcome, rows: np.ndarray) -> None:
        for key, table in self.observations.items():
            outcome.final[key][rows] = table[rows]

    def _leave(self, session: Seat) -> None:
        self._seats.remove(session)
        outcome, rows = self._outcome, session.rows
        (self._left if self._rests and outcome else self._vacant)[rows] = True
        if outcome is not None:
            rows = rows[~outcome.ended[rows]]
            self._keep_final(outcome, rows)
            outcome.truncated[rows] = outcome.lost[rows] = True

"""The server's loop: read what has arrived, update if it is time, and act for whoever waits."""

import itertools
import logging
import time
import traceback
from dataclasses import dataclass

import numpy as np

from plugrl_protocol import messages, packed, plain
from plugrl_protocol.channel import Channel
from plugrl_protocol.common.command import Signals
from plugrl_protocol.errors import PlugRLError, ProtocolError, Refusal
from plugrl_protocol.messages import Action, Assignment, Feedback, Infer
from plugrl_protocol.observation import join_arrays
from plugrl_protocol.rows import Rows
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.config import ServingOptions
from plugrl_server.policy.base import Actor, Arrays
from plugrl_server.run import Run
from plugrl_server.serving.session import Session

_log = logging.getLogger(__name__)
_TICK_S, _BATCH_WAIT_S = 0.1, 0.01
_NO_ACTIONS = np.zeros((1, 0), np.float32)


@dataclass(slots=True, eq=False)
class Peer:
    channel: Channel
    number: int
    heard_at: float
    session: Session | None = None
    is_gone: bool = False


@dataclass(slots=True)
class Request:
    peer: Peer
    session: Session
    group: int
    rows: Rows
    idle: Rows | None
    is_packed: bool
    assignment: Assignment | None = None


class Server:
    def __init__(self, board: Switchboard, run: Run, options: ServingOptions) -> None:
        self._board, self._run, self._options = board, run, options
        self._peers: dict[Channel, Peer] = {}
        self._numbers = itertools.count()
        self._requests: list[Request] = []
        self._batch_due_at: float | None = None
        self._now = time.monotonic()

    def serve(self, signals: Signals) -> None:
        """Until the run is finished."""
        run, board, tick_at = self._run, self._board, 0.0
        while not run.is_finished:
            news = board.wait(_TICK_S if self._batch_due_at is None else 0.001)
            self._now = time.monotonic()
            for channel in news:
                self._attend(channel)
            if self._now > tick_at:
                tick_at = self._now + _TICK_S
                signals.check()
                run.tick()
                self._end_overdue()
            while run.buffer.is_full and not run.is_finished:
                signals.check()
                run.update()
            if self._requests and not run.is_finished:
                self._answer()

    def _attend(self, channel: Channel) -> None:
        peer = self._peers.get(channel)
        if peer is None:
            if not channel.is_open:
                return
            peer = self._peers[channel] = Peer(channel, next(self._numbers), self._now)
            self._board.send(channel, [plain.encode_metadata(self._run.metadata())])
        try:
            while channel.inbox:
                peer.heard_at = self._now
                self._receive(peer, channel.inbox.popleft())
        except ProtocolError as error:
            self._dismiss(
                peer, f"broke the protocol: {error}", messages.GOING_AWAY, messages.RESYNC
            )
        except Refusal as error:
            self._dismiss(peer, f"was refused: {error}", messages.REFUSED, text=str(error))
        except (PlugRLError, OSError):
            raise  # The run's own files are at fault, not this client.
        except Exception:
            problem = f"could not be served:\n{traceback.format_exc().rstrip()}"
            self._dismiss(peer, problem, messages.SERVER_ERROR, messages.FAULT)
        if not (channel.is_open or peer.is_gone):
            _log.log(self._run.roster_log_level, "Client %d left", peer.number)
            self._forget(peer)

    def _receive(self, peer: Peer, frame: bytes | str) -> None:
        if isinstance(frame, str):
            raise ProtocolError("it sent a text frame")
        if frame.startswith(packed.STEP_PREFIX):
            feedback, infer = packed.decode_step(frame)
            self._take_feedback(peer, feedback)
            self._take_infer(peer, infer, is_packed=True)
        elif isinstance(message := plain.decode_request(frame), Infer):
            self._take_infer(peer, message, is_packed=False)
        else:
            self._take_feedback(peer, message)

    def _take_feedback(self, peer: Peer, feedback: Feedback) -> None:
        if (session := peer.session) is None:
            raise ProtocolError("got feedback while infer was due")
        source = session.process_id, feedback.group
        self._run.collect(source, feedback.rows.count, *session.feedback(feedback))

    def _take_infer(self, peer: Peer, infer: Infer, is_packed: bool) -> None:
        if peer.session is None:
            peer.session = self._run.admit(peer.number, infer)
        peer.session.infer(infer)
        self._requests.append(
            Request(peer, peer.session, infer.group, infer.rows, infer.idle, is_packed)
        )

    def _answer(self) -> None:
        """Act for every request that may go ahead, in as few batches as the run allows."""
        if self._options.mini_infer_batch_size and self._waits_for_more():
            return
        run, requests, self._requests = self._run, self._requests, []
        batches: dict[object, list[Request]] = {}
        for request in requests:
            session = request.session
            if not run.buffer.wants((session.process_id, request.group)):
                self._requests.append(request)
                continue
            if request.idle is not None:
                request.assignment = session.assign(request.idle)
            if request.rows.count:
                # Rounding depends on a batch's size, so a run that must repeat keeps groups apart.
                key = id(request) if run.is_repeatable else session.actor
                batches.setdefault(key, []).append(request)
            elif request.idle is None or request.assignment is not None:
                self._reply(request, _NO_ACTIONS, {})
            else:
                self._requests.append(request)  # The group rests until there is an episode for it.
        for batch in batches.values():
            self._act(batch[0].session.actor, batch)

    def _act(self, actor: Actor, batch: list[Request]) -> None:
        if self._run.act_delay_s:
            time.sleep(self._run.act_delay_s)
        if len(batch) == 1:
            self._reply(batch[0], *actor.act(*batch[0].session.inputs(batch[0].rows)))
            return
        inputs, keys = zip(
            *(request.session.inputs(request.rows) for request in batch), strict=True
        )
        chunk, notes = actor.act(join_arrays(inputs), np.concatenate(keys))
        start = 0
        for request in batch:
            part = slice(start, start := start + request.rows.count)
            self._reply(request, chunk[:, part], {name: x[part] for name, x in notes.items()})

    def _reply(self, request: Request, chunk: np.ndarray, notes: Arrays) -> None:
        if request.is_packed:
            frame = packed.encode_action(chunk, request.group)
        else:
            frame = plain.encode_action(
                Action(chunk, request.group, request.rows, request.assignment)
            )
        self._board.send(request.peer.channel, [frame])
        request.session.acted(request.group, request.rows, notes)
        request.peer.heard_at = time.monotonic()

    def _waits_for_more(self) -> bool:
        """Whether to hold a small batch back, which is only worth it while others may yet ask."""
        rows = sum(request.rows.count for request in self._requests)
        if 0 < rows < (self._options.mini_infer_batch_size or 0) and any(self._stepping()):
            self._batch_due_at = self._batch_due_at or self._now + _BATCH_WAIT_S
            if self._now < self._batch_due_at:
                return True
        self._batch_due_at = None
        return False

    def _stepping(self) -> list[Peer]:
        peers = self._peers.values()
        return [
            peer for peer in peers if peer.session and peer.session.conversation.awaits_feedback
        ]

    def _end_overdue(self) -> None:
        if (timeout := self._options.feedback_wait_timeout) is not None:
            for peer in self._stepping():
                if self._now - peer.heard_at > timeout:
                    problem = f"sent no feedback for {timeout:g} s"
                    self._dismiss(peer, problem, messages.GOING_AWAY, messages.FEEDBACK_TIMEOUT)

    def _dismiss(
        self, peer: Peer, problem: str, code: int, reason: str = "", text: str | None = None
    ) -> None:
        # A worker of our own command shows the text that it is sent.
        level = self._run.roster_log_level if text and self._run.is_private else logging.WARNING
        _log.log(level, "Client %d %s", peer.number, problem)
        self._board.hang_up(peer.channel, code, reason, text)
        self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        peer.is_gone = True
        peer.channel.inbox.clear()
        del self._peers[peer.channel]
        self._requests = [request for request in self._requests if request.peer is not peer]
        if peer.session is not None:
            peer.session.close()

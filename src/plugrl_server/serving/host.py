"""A server's connections: their messages come in decoded, and a faulty one goes, told why."""

import itertools
import logging
import time
import traceback
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from plugrl_protocol import messages, openpi, packed, plain
from plugrl_protocol.channel import Channel
from plugrl_protocol.common.console import Throttle
from plugrl_protocol.errors import PlugRLError, ProtocolError, Refusal, printable
from plugrl_protocol.messages import Action, Assignment, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.serving.options import Limits

client_log = logging.getLogger(__name__)
client_log.addFilter(Throttle(burst=500))
TICK_S = 0.1
NO_ACTIONS = np.zeros((1, 0), np.float32)


class Holder(Protocol):
    @property
    def held_bytes(self) -> int: ...


SessionT = TypeVar("SessionT", bound=Holder)


@dataclass(slots=True, eq=False)
class Peer(Generic[SessionT]):
    channel: Channel
    number: int
    heard_at: float
    session: SessionT | None = None
    """From its first infer on."""
    is_gone: bool = False
    speaks_openpi: bool = False
    is_paused: bool = False
    """An openpi client may send ahead, and then its next request waits for this one's answer."""


@dataclass(slots=True, eq=False)
class Request(Generic[SessionT]):
    peer: Peer[SessionT]
    session: SessionT
    group: int
    rows: Rows
    idle: Rows | None
    is_packed: bool
    assignment: Assignment | None = None


class Host(Generic[SessionT]):
    """A subclass says what the messages mean. With `is_private`, the clients are its command's."""

    def __init__(self, board: Switchboard, limits: Limits, is_private: bool = False) -> None:
        self._board, self._limits, self._is_private = board, limits, is_private
        self._peers: dict[Channel, Peer[SessionT]] = {}
        self._numbers = itertools.count()
        self._now = self._tick_at = time.monotonic()
        board.greet_with(lambda: plain.encode_metadata(self._metadata()))

    def _metadata(self) -> dict[str, Any]:
        raise NotImplementedError

    def _take_infer(self, peer: Peer[SessionT], infer: Infer, is_packed: bool) -> None:
        raise NotImplementedError

    def _take_guest(self, peer: Peer[SessionT], observation: Observation) -> None:
        """An openpi client's request."""
        raise Refusal("This server has no policy to ask")

    def _take_feedback(self, session: SessionT, feedback: Feedback) -> None:
        raise NotImplementedError

    def _leave(self, session: SessionT) -> None:
        raise NotImplementedError

    def _tick(self) -> None:
        """A few times a second."""
        held = self._board.held_bytes()
        sizes = {
            peer: held.get(channel, 0) + (peer.session.held_bytes if peer.session else 0)
            for channel, peer in self._peers.items()
        }
        while sum(sizes.values()) > (limit := self._limits.buffered_bytes):
            largest = max(sizes, key=sizes.__getitem__)
            size = sizes.pop(largest)
            problem = (
                f"The server holds over {limit >> 20:,} MiB for its clients, the limit set by its "
                f"--max-buffered-mib, and this one has the most, {size >> 20:,} MiB"
            )
            self._blame(largest, Refusal(problem))

    def _tick_soon(self) -> None:
        """Before anyone is answered."""
        self._tick_at = 0.0

    def _listen(self, timeout: float) -> None:
        """Take in what arrives within `timeout` seconds."""
        news = self._board.wait(timeout)
        self._now = time.monotonic()
        for channel in news:
            self._attend(channel)
        if self._now > self._tick_at:
            self._tick_at = self._now + TICK_S
            self._tick()

    def _attend(self, channel: Channel) -> None:
        peer = self._peers.get(channel)
        if peer is None:
            if not channel.is_open:
                return
            peer = self._peers[channel] = Peer(channel, next(self._numbers), self._now)
            if len(self._peers) > self._limits.max_connections:
                self._make_room()
        try:
            while channel.inbox and not peer.is_paused:
                peer.heard_at = self._now
                self._receive(peer, channel.inbox.popleft())
        except Exception as error:
            self._blame(peer, error)
        if not (channel.is_open or peer.is_gone):
            close, protocol = channel.protocol.close_sent, channel.protocol
            if close and close.reason and not protocol.close_rcvd_then_sent:
                client_log.warning("Client %d was closed: %s", peer.number, printable(close.reason))
            elif peer.session and not self._is_private:
                client_log.info("Client %d left", peer.number)
            self._forget(peer)

    def _make_room(self) -> None:
        """The oldest connection that has asked for nothing goes, which may be the newest."""
        peer = next(peer for peer in self._peers.values() if peer.session is None)
        problem = f"The server has its --max-connections of {self._limits.max_connections:,}"
        self._blame(peer, Refusal(problem))

    def _receive(self, peer: Peer[SessionT], frame: bytes | str) -> None:
        if isinstance(frame, str):
            raise ProtocolError("it sent a text frame")
        feedback = infer = None
        if is_packed := frame.startswith(packed.STEP_PREFIX):
            feedback, infer = packed.decode_step(frame)
        elif isinstance(message := plain.decode_request(frame), Infer):
            infer = message
        elif isinstance(message, Feedback):
            feedback = message
        elif peer.session is None or peer.speaks_openpi:
            peer.speaks_openpi = peer.is_paused = True
            self._take_guest(peer, message)
            return
        else:
            raise ProtocolError("a message lacks message_type")
        if peer.speaks_openpi:
            raise ProtocolError("a connection must keep to one protocol")
        if feedback is not None:
            if peer.session is None:
                raise ProtocolError("got feedback while infer was due")
            self._take_feedback(peer.session, feedback)
        if infer is not None:
            self._take_infer(peer, infer, is_packed)

    def _send(self, request: Request[SessionT], chunk: np.ndarray) -> None:
        if request.is_packed and request.assignment is None:
            frame = packed.encode_action(chunk, request.group)
        elif request.peer.speaks_openpi:
            frame = openpi.encode_reply(chunk[:, 0], time.monotonic() - request.peer.heard_at)
            request.peer.is_paused = False
            if request.peer.channel.inbox:
                self._board.remind(request.peer.channel)
        else:
            action = Action(chunk, request.group, request.rows, request.assignment)
            frame = plain.encode_action(action)
        self._board.send(request.peer.channel, [frame])
        request.peer.heard_at = time.monotonic()

    def _blame(self, peer: Peer[SessionT], error: Exception) -> None:
        """End the connection that `error` arose from. A traceback stays on this side."""
        why = printable(str(error))
        peer.speaks_openpi |= isinstance(error, openpi.BadRequest) and peer.session is None
        if isinstance(error, ProtocolError):
            self._dismiss(peer, f"broke the protocol: {why}", messages.RESYNC, why=why)
        elif isinstance(error, Refusal):
            self._dismiss(peer, f"was refused: {why}", "", messages.REFUSED, why)
        elif isinstance(error, PlugRLError):
            raise error  # The run's own files are at fault, not this client.
        else:
            problem = f"could not be served:\n{''.join(traceback.format_exception(error)).rstrip()}"
            self._dismiss(peer, problem, messages.FAULT, messages.SERVER_ERROR)

    def _dismiss(
        self,
        peer: Peer[SessionT],
        problem: str,
        reason: str,
        code: int = messages.GOING_AWAY,
        why: str = "",
    ) -> None:
        if not peer.is_gone:
            # A worker of our own command shows the text that it is sent.
            is_shown = self._is_private and code == messages.REFUSED
            level = logging.DEBUG if is_shown else logging.WARNING
            client_log.log(level, "Client %d %s", peer.number, problem)
            if peer.speaks_openpi:  # Its one form of error.
                code, reason, why = messages.SERVER_ERROR, messages.FAULT, why or messages.FAULT
            self._board.hang_up(peer.channel, code, reason, why)
            self._forget(peer)

    def _forget(self, peer: Peer[SessionT]) -> None:
        peer.is_gone = True
        peer.channel.inbox.clear()
        del self._peers[peer.channel]
        if peer.session is not None:
            self._leave(peer.session)

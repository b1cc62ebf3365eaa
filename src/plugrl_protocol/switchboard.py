"""Waits on channels, and keeps them answering while their owner is busy."""

import math
import os
import select
import threading
import time
from collections.abc import Callable

from websockets.protocol import Side

from plugrl_protocol.channel import Channel

_SPIN_S = 500e-6
_TICK_S = 0.1
_HANDSHAKE_S, _CLOSE_S = 10.0, 2.0
_MOST_QUEUED = 2048
"""Messages in an inbox or unsent. A conversation has at most two for each group."""
MOST_PENDING = 1024
"""Connections that are opening or closing."""
_BOTH_WAYS = select.POLLIN | select.POLLOUT


class Switchboard:
    """All reading and writing happens on the owner's thread, so a message wakes nothing else.

    Only when the owner stays away, in a long env step or update, does a second thread stand in. It
    accepts connections, answers pings and fills inboxes, until the channels hold `most_bytes`.
    """

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes
        self._poller = select.poll()
        self._channels: dict[int, Channel] = {}
        self._listeners: dict[int, Callable[[], Channel | None]] = {}
        self._greeting: Callable[[], bytes] | None = None
        self._ungreeted: set[Channel] = set()
        self._writing: set[Channel] = set()
        self._deadlines: dict[Channel, float] = {}
        self._news: dict[Channel, None] = {}
        self._usual_wait = self._crowded_until = 0.0
        self._attended = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._stand_in = threading.Thread(target=self._keep_alive, name="keep-alive", daemon=True)
        self._stand_in.start()

    def listen(self, fileno: int, accept: Callable[[], Channel | None]) -> None:
        with self._lock:
            self._listeners[fileno] = accept
            self._poller.register(fileno, select.POLLIN)

    def greet_with(self, greeting: Callable[[], bytes]) -> None:
        """Send this to each accepted channel as soon as it opens, even if the owner is away."""
        with self._lock:
            self._greeting = greeting
            for channel in list(self._ungreeted):
                self._review(channel)

    def add(self, channel: Channel) -> None:
        with self._lock:
            self._add(channel)

    def send(self, channel: Channel, messages: list[bytes]) -> None:
        with self._lock:
            channel.send(messages)
            if channel.unsent:
                self._review(channel)

    def ping(self, channel: Channel) -> None:
        with self._lock:
            channel.ping()
            if channel.unsent:
                self._review(channel)

    def remind(self, channel: Channel) -> None:
        """Have the next `wait` return this channel, whose inbox was left unfinished."""
        with self._lock:
            self._news[channel] = None

    def held_bytes(self) -> dict[Channel, int]:
        with self._lock:
            return {channel: channel.held_bytes for channel in self._channels.values()}

    def hang_up(self, channel: Channel, code: int, reason: str = "", why: str = "") -> None:
        with self._lock:
            if channel.is_open:
                channel.close(code, reason, why)
                self._deadlines[channel] = time.monotonic() + _CLOSE_S
                self._review(channel)

    def wait(self, timeout: float) -> dict[Channel, None]:
        """The channels on which anything arrived or changed, or none after `timeout` seconds."""
        with self._lock:
            self._attended = True
            self._serve(self._poller.poll(0) if self._news else self._idle(timeout))
            news, self._news = self._news, {}
            return news

    def close(self, code: int, reason: str = "") -> None:
        """Close every channel, giving the peers a moment to read why."""
        self._closed.set()
        self._stand_in.join()
        while self._listeners:
            self._poller.unregister(self._listeners.popitem()[0])
        for channel in list(self._channels.values()):
            self.hang_up(channel, code, reason)
            if channel.protocol.close_sent is None:
                self._drop(channel)
        while self._channels:
            self.wait(_TICK_S)

    def _idle(self, timeout: float) -> list[tuple[int, int]]:
        # Waking a sleeping core takes longer than a whole round trip on loopback. So spin, but
        # only while waits have been short, and give way to anything else that wants the core.
        poll, clock = self._poller.poll, time.perf_counter
        began, events = clock(), []
        if self._usual_wait < _SPIN_S * 2 / 3 and began > self._crowded_until:
            now = began
            while not (events := poll(0)) and now - began < _SPIN_S:
                os.sched_yield()
                before, now = now, clock()
                if now - before > 2 * _SPIN_S:
                    # Something else took the core for a whole turn. A sleeper would get it back
                    # sooner, so keep such losses to a twentieth of the time.
                    self._crowded_until = now + 20 * (now - before)
        events = events or poll(timeout * 1000)
        waited = clock() - began
        self._usual_wait += (min(waited, 3 * _SPIN_S) - self._usual_wait) / 8
        return events

    def _serve(self, events: list[tuple[int, int]]) -> None:
        for fileno, event in events:
            if channel := self._channels.get(fileno):
                if event != select.POLLOUT:
                    channel.read()
                if channel.unsent or self._writing or not channel.is_open or self._deadlines:
                    channel.flush()
                    self._review(channel)
                self._news[channel] = None
            elif fileno in self._listeners and (channel := self._listeners[fileno]()):
                self._ungreeted.add(channel)
                self._add(channel)
                self._deadlines[channel] = time.monotonic() + _HANDSHAKE_S
                if len(self._deadlines) > MOST_PENDING:
                    self._drop(next(iter(self._deadlines)))
        if self._deadlines:
            now = time.monotonic()
            for channel in [c for c, deadline in self._deadlines.items() if deadline < now]:
                self._drop(channel)

    def _add(self, channel: Channel) -> None:
        self._channels[channel.stream.fileno()] = channel
        self._poller.register(channel.stream, select.POLLIN)
        self._review(channel)

    def _review(self, channel: Channel) -> None:
        """Bring the poller and the deadlines in line with a channel's state."""
        protocol = channel.protocol
        if channel.is_open:
            self._deadlines.pop(channel, None)
            if self._greeting and channel in self._ungreeted:
                self._ungreeted.remove(channel)
                channel.send([self._greeting()])
        # The server closes the stream first, but not while the peer may still be sending: that
        # would reset the connection before our last words are read.
        is_heard = protocol.close_rcvd is not None or protocol.close_sent is None
        has_ended = protocol.side is Side.SERVER and protocol.eof_sent and is_heard
        is_deaf = len(channel.unsent) > _MOST_QUEUED
        if channel.finished or is_deaf or (has_ended and not channel.unsent):
            self._drop(channel)
            return
        if protocol.close_expected():
            self._deadlines.setdefault(channel, time.monotonic() + _CLOSE_S)
        if bool(channel.unsent) != (channel in self._writing):
            self._writing ^= {channel}
            self._poller.modify(channel.stream, _BOTH_WAYS if channel.unsent else select.POLLIN)

    def _drop(self, channel: Channel) -> None:
        if self._channels.pop(channel.stream.fileno(), None):
            self._poller.unregister(channel.stream)
            channel.stream.close()
        channel.is_open, channel.finished = False, True
        channel.unsent.clear()
        self._writing.discard(channel)
        self._ungreeted.discard(channel)
        self._deadlines.pop(channel, None)
        self._news[channel] = None

    def _keep_alive(self) -> None:
        while not self._closed.wait(_TICK_S):
            self._attended = False
            busy = not self._closed.wait(_TICK_S)
            while busy and not self._attended and self._lock.acquire(blocking=False):
                try:
                    self._serve(events := self._affordable(self._poller.poll(1)))
                    busy = bool(events)
                finally:
                    self._lock.release()

    def _affordable(self, events: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Nobody empties the inboxes just now, so what does not fit must wait in its socket."""
        channels = self._channels
        is_full = events and sum(x.held_bytes for x in channels.values()) > self._most_bytes
        return [
            (fileno, event)
            for fileno, event in events
            if not ((x := channels.get(fileno)) and x.is_open)
            or not (is_full or len(x.inbox) > _MOST_QUEUED)
        ]

"""One websocket, over a stream that its owner opened.

`websockets` does the handshake, control frames, fragments and closing. Whole binary frames go
around it, because it copies each of them several times and they are nearly all of the traffic.
"""

import collections
import logging
import os
import ssl
import struct
import time
import typing
from collections.abc import Callable, Iterator

from websockets.frames import CloseCode, Frame, Opcode, apply_mask
from websockets.http11 import Request, Response
from websockets.protocol import Protocol, Side, State

MAX_MESSAGE_BYTES = 2**30
SILENT = logging.Logger("websockets", logging.CRITICAL)
"""For `websockets`, which at the debug level would log the header with the API key."""
_WHY = b"why: "
_MOST_SMALL_FRAMES = 256
"""Pings and tiny fragments in one read. Each costs as much as a whole step does."""
_KEPT_BUFFER_BYTES = 2**27
_WHOLE_BINARY, _MASKED = 0x82, 0x80
# At least one TLS record, or decrypted bytes could stay behind where `poll` cannot see them.
_READ_BYTES = 2**16
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_SHORT, _MEDIUM, _LONG = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))


class Stream(typing.Protocol):
    def fileno(self) -> int: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def send(self, data: bytes | memoryview, /) -> int: ...
    def setblocking(self, flag: bool, /) -> None: ...
    def close(self) -> None: ...


def _random_masks() -> Iterator[bytes]:
    while True:
        yield from (mask for (mask,) in struct.iter_unpack("4s", os.urandom(4096)))


class Channel:
    def __init__(
        self,
        stream: Stream,
        protocol: Protocol,
        on_request: Callable[[Request], None] | None = None,
        limit: int = MAX_MESSAGE_BYTES,
    ) -> None:
        stream.setblocking(False)
        self.stream, self.protocol = stream, protocol
        self.inbox: collections.deque[bytes | str] = collections.deque()
        self.unsent: collections.deque[bytes | memoryview] = collections.deque()
        self.response: Response | None = None
        self.is_open = False
        """The handshake has succeeded, and neither side has begun to close."""
        self.finished = False
        """Nothing more will be read."""
        self.why = ""
        """What the peer gave as the cause of its closing, besides the close reason."""
        self.round_trips: list[float] = []
        """The seconds that each `ping` took to be answered."""
        self._pinged_at: dict[bytes, float] = {}
        self._on_request, self._limit = on_request, limit
        self._is_client = protocol.side is Side.CLIENT
        self._buffer = memoryview(bytearray(2 * _READ_BYTES))
        self._filled = self._small_frames = 0
        self._fragments = bytearray()
        self._fragmented: Opcode | None = None
        self._masks = _random_masks()
        self.sync()

    @property
    def held_bytes(self) -> int:
        queued = sum(map(len, self.inbox)) + sum(map(len, self.unsent))
        return len(self._buffer) + len(self._fragments) + queued

    def read(self) -> None:
        """Take what the stream has, and put the messages that it completes in the inbox."""
        if len(self._buffer) - self._filled < _READ_BYTES:
            self._resize(min(2 * len(self._buffer), self._limit + 2 * _READ_BYTES))
        try:
            count = self.stream.recv_into(self._buffer[self._filled :])
        except _NOT_NOW:
            return
        except OSError:
            count = 0
        if not count:
            self.protocol.receive_eof()
            self.sync()
            self.finished = True
            self.unsent.clear()
            return
        start, end, self._small_frames = 0, self._filled + count, 0
        while start < end and (after := self._consume(start, end)) > start:
            start = after
        self._filled = end - start
        if start and self._filled:
            self._buffer[: self._filled] = self._buffer[start:end]
        elif start > _KEPT_BUFFER_BYTES:
            self._resize(2 * _READ_BYTES)

    def _resize(self, size: int) -> None:
        old, self._buffer = self._buffer, memoryview(bytearray(size))
        self._buffer[: self._filled] = old[: self._filled]

    def _consume(self, start: int, end: int) -> int:
        """Handle one frame if it is all there, and return where it ends."""
        buffer = self._buffer
        if not self.is_open:
            if self.protocol.state is not State.CONNECTING or self.protocol.eof_sent:
                return self._hand_over(start, end)
            # By lines, so that frames right behind the handshake stay ours to split.
            line = bytes(buffer[start : min(end, start + 4096)]).partition(b"\n")
            return self._hand_over(start, start + len(line[0]) + len(line[1]))
        if end - start < 2:
            return start
        size, body = buffer[start + 1] & 0x7F, start + 2
        masked = buffer[start + 1] >= _MASKED
        if size >= 126:
            body += 2 if size == 126 else 8
            if body > end:
                return start
            size = int.from_bytes(buffer[start + 2 : body], "big")
            if (total := size + len(self._fragments)) > self._limit:
                return self._fail(CloseCode.MESSAGE_TOO_BIG, self._too_big(total), end)
        if masked:
            body += 4
        if (stop := body + size) > end:
            return start
        if (
            buffer[start] != _WHOLE_BINARY
            or masked == self._is_client
            or self._fragmented is not None
        ):
            self._small_frames += size < 126
            if self._small_frames > _MOST_SMALL_FRAMES:
                return self._fail(CloseCode.POLICY_VIOLATION, "Too many pings or fragments", end)
            return self._hand_over(start, stop)
        data = buffer[body:stop]
        self.inbox.append(
            apply_mask(data, bytes(buffer[body - 4 : body])) if masked else bytes(data)
        )
        return stop

    def _too_big(self, size: int) -> str:
        flag = "" if self._is_client else " set by the server's --max-message-mib"
        return f"A message of {size:,} bytes is over the limit of {self._limit:,}{flag}"

    def _fail(self, code: CloseCode, reason: str, end: int) -> int:
        """Close, and from here on discard what arrives."""
        self.protocol.fail(code, reason)
        self.sync()
        return end

    def _hand_over(self, start: int, stop: int) -> int:
        if self._is_client or self.protocol.close_sent is None or stop - start < 256:
            self.protocol.receive_data(bytes(self._buffer[start:stop]))
        else:  # A peer that is told to go and sends on is no longer worth parsing.
            self.protocol.fail(CloseCode.ABNORMAL_CLOSURE)
        for event in self.protocol.events_received():
            if isinstance(event, Response):
                self.response = event
            elif isinstance(event, Request):
                assert self._on_request is not None
                self._on_request(event)
            else:
                self._take(event)
        self.sync()
        return stop

    def _take(self, frame: Frame) -> None:
        if frame.opcode is Opcode.PING and bytes(frame.data).startswith(_WHY):
            self.why = bytes(frame.data).removeprefix(_WHY).decode(errors="replace")
        elif frame.opcode is Opcode.PONG and (sent := self._pinged_at.pop(bytes(frame.data), 0)):
            self.round_trips.append(time.perf_counter() - sent)
        elif frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            self._fragmented = self._fragmented or frame.opcode
            self._fragments += frame.data
            if frame.fin:
                data, is_text = self._fragments, self._fragmented is Opcode.TEXT
                self.inbox.append(data.decode(errors="replace") if is_text else bytes(data))
                self._fragments, self._fragmented = bytearray(), None

    def sync(self) -> None:
        """Send what `protocol` wants sent, and follow its state."""
        self.unsent.extend(data for data in self.protocol.data_to_send() if data)
        self.is_open = self.protocol.state is State.OPEN
        self.flush()

    def send(self, messages: list[bytes]) -> None:
        """Send binary messages, in one system call if they are small. Ignored once closing."""
        if not self.is_open:
            return
        parts: list[bytes] = []
        flag, size = _MASKED if self._is_client else 0, 0
        for message in messages:
            if (size := len(message)) < 126:
                header = _SHORT(_WHOLE_BINARY, flag | size)
            elif size < 2**16:
                header = _MEDIUM(_WHOLE_BINARY, flag | 126, size)
            else:
                header = _LONG(_WHOLE_BINARY, flag | 127, size)
            if flag:
                mask = next(self._masks)
                parts += header + mask, apply_mask(message, mask)
            else:
                parts += header, message
        if len(parts[1]) + size < 2**19:
            self.unsent.append(b"".join(parts))
        else:
            self.unsent.extend(parts)
        self.flush()

    def ping(self) -> None:
        if self.is_open:
            self.protocol.send_ping(mark := next(self._masks))
            self._pinged_at[mark] = time.perf_counter()
            self.sync()

    def flush(self) -> None:
        """Write as much as the stream takes without waiting."""
        unsent = self.unsent
        try:
            while unsent:
                count = self.stream.send(unsent[0])
                if count < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[count:]
                else:
                    unsent.popleft()
        except _NOT_NOW:
            pass
        except OSError:
            unsent.clear()  # Reading will find the end, and the close frame if one came first.

    def close(self, code: int, reason: str = "", why: str = "") -> None:
        """Begin the closing handshake, after saying `why` if that is given."""
        if not self.is_open:
            return
        if why and code != CloseCode.GOING_AWAY:
            self.protocol.send_text(why.encode(errors="replace"))
        elif why:  # Version 1 fixes the other reasons, and takes any text message as fatal.
            self.protocol.send_ping((_WHY + why.encode(errors="replace"))[:125])
        self.protocol.send_close(code, reason)
        self.sync()

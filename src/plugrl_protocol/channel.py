"""One websocket, over a stream that its owner opened.

`websockets` does the handshake, control frames, fragments and closing. Whole binary frames go
around it, because it copies each of them several times and they are nearly all of the traffic.
"""

import collections
import os
import ssl
import struct
import typing
from collections.abc import Callable, Iterator

from websockets.frames import Frame, Opcode, apply_mask
from websockets.http11 import Request, Response
from websockets.protocol import Protocol, Side, State

MAX_MESSAGE_BYTES = 2**30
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
        self._on_request = on_request
        self._is_client = protocol.side is Side.CLIENT
        self._buffer = memoryview(bytearray(2 * _READ_BYTES))
        self._filled = 0
        self._fragments: list[Frame] = []
        self._masks = _random_masks()
        self.sync()

    def read(self) -> None:
        """Take what the stream has, and put the messages that it completes in the inbox."""
        if len(self._buffer) - self._filled < _READ_BYTES:
            self._buffer = memoryview(bytearray(self._buffer) + bytes(len(self._buffer)))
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
        start, end = 0, self._filled + count
        while start < end and (after := self._consume(start, end)) > start:
            start = after
        self._filled = end - start
        if start and self._filled:
            self._buffer[: self._filled] = self._buffer[start:end]

    def _consume(self, start: int, end: int) -> int:
        """Handle one frame if it is all there, and return where it ends."""
        buffer = self._buffer
        if not self.is_open:
            if self.protocol.state is not State.CONNECTING:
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
            if size > MAX_MESSAGE_BYTES:
                return self._hand_over(start, body)
        if masked:
            body += 4
        if (stop := body + size) > end:
            return start
        if buffer[start] != _WHOLE_BINARY or masked == self._is_client or self._fragments:
            return self._hand_over(start, stop)
        data = buffer[body:stop]
        self.inbox.append(
            apply_mask(data, bytes(buffer[body - 4 : body])) if masked else bytes(data)
        )
        return stop

    def _hand_over(self, start: int, stop: int) -> int:
        self.protocol.receive_data(bytes(self._buffer[start:stop]))
        for event in self.protocol.events_received():
            if isinstance(event, Response):
                self.response = event
            elif isinstance(event, Request):
                assert self._on_request is not None
                self._on_request(event)
            elif event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._fragments.append(event)
                if event.fin:
                    data = b"".join(frame.data for frame in self._fragments)
                    is_text = self._fragments[0].opcode is Opcode.TEXT
                    self.inbox.append(data.decode(errors="replace") if is_text else data)
                    self._fragments.clear()
        self.sync()
        return stop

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

    def close(self, code: int, reason: str = "", text: str | None = None) -> None:
        """Begin the closing handshake, after a last text message if one is given."""
        if self.is_open:
            if text is not None:
                self.protocol.send_text(text.encode())
            self.protocol.send_close(code, reason)
            self.sync()

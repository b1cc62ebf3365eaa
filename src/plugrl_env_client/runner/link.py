"""One connection to a policy server, in terms of messages."""

from collections.abc import Callable
from typing import Any

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.runner.dial import dial, locate
from plugrl_protocol import packed, plain
from plugrl_protocol.errors import PlugRLError, ProtocolError, printable
from plugrl_protocol.messages import (
    NORMAL,
    PACKED,
    PROTOCOL_VERSION,
    STOP,
    TOO_BIG,
    Action,
    Feedback,
    Infer,
)
from plugrl_protocol.switchboard import Switchboard


class Disconnected(Exception):
    def __init__(self, code: int | None = None, reason: str = "", why: str = "") -> None:
        said = ": ".join(filter(None, [f"closed with {code} {reason}".strip(), why]))
        super().__init__(printable(said) if code else "the connection broke")
        self.run_finished = reason == STOP


class Link:
    """`on_wait` is called a few times a second while nothing arrives."""

    def __init__(self, config: ClientConfig[Any], on_wait: Callable[[], None]) -> None:
        uri = locate(config.server_host, config.server_port)
        self._board, self._on_wait = Switchboard(), on_wait
        try:
            self._channel = dial(
                self._board,
                uri,
                config.connect_timeout,
                on_wait,
                config.tls_ca,
                config.peer_timeout,
            )
            self.metadata = self._greeting()
        except BaseException:
            self.close()
            raise
        offered = self.metadata.get("features")
        self.features = set(map(str, offered)) if isinstance(offered, list) else set()
        self._packs = PACKED in self.features

    def _greeting(self) -> dict[str, Any]:
        try:
            metadata = plain.decode_metadata(self._next_frame())
        except ProtocolError as error:
            raise PlugRLError(f"The server does not speak PlugRL's protocol: {error}") from None
        if (version := metadata.get("protocol_version")) not in (None, PROTOCOL_VERSION):
            raise PlugRLError(f"The server speaks protocol {version}, not {PROTOCOL_VERSION}")
        return metadata

    def send(self, feedback: Feedback | None, infer: Infer | None) -> None:
        if infer is None:
            frames = [plain.encode_feedback(feedback, self.features)] if feedback else []
        elif self._packs and feedback is not None and infer.idle is None:
            frames = [packed.encode_step(feedback, infer)]
        else:
            frames = plain.encode_step(feedback, infer, self.features)
        self._board.send(self._channel, frames)
        # The server should have all of this group's request before the next group steps.
        while self._channel.unsent and self._channel.is_open:
            self._wait()

    def receive(self) -> Action:
        frame = self._next_frame()
        if frame.startswith(packed.CHUNK_PREFIX):
            return packed.decode_action(frame)
        return plain.decode_action(frame)

    def close(self) -> None:
        self._board.close(NORMAL)

    def _next_frame(self) -> bytes:
        channel = self._channel
        while not channel.inbox:
            close = channel.protocol.close_rcvd
            if close and close.code == TOO_BIG:
                raise PlugRLError(f"{printable(close.reason)}; raise that, or lower --num-envs")
            if close or channel.finished:
                raise (
                    Disconnected(close.code, close.reason, channel.why) if close else Disconnected()
                )
            self._wait()
        frame = channel.inbox.popleft()
        if isinstance(frame, str):
            raise PlugRLError(f"The server says: {printable(frame, 10_000)}")
        return frame

    def _wait(self) -> None:
        if not self._board.wait(0.1):
            self._on_wait()

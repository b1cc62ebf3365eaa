"""One connection to a policy server, in terms of messages."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

from plugrl_env_client.config import ClientConfig, OpenPiConfig
from plugrl_env_client.runner.dial import dial, locate
from plugrl_env_client.runner.openpi_link import OpenPi
from plugrl_protocol import packed, plain
from plugrl_protocol.codec import pack
from plugrl_protocol.errors import PlugRLError, ProtocolError, printable
from plugrl_protocol.messages import (
    GROUPS,
    NORMAL,
    OPENPI,
    PACKED,
    PROTOCOL_VERSION,
    REUSE,
    STOP,
    TOO_BIG,
    Action,
    Course,
    Feedback,
    Infer,
)
from plugrl_protocol.switchboard import Switchboard

_ARRIVALS, _PING_EVERY_S, _PING_FOR_S = 5, 0.001, 2.0


class Disconnected(Exception):
    def __init__(self, code: int | None = None, reason: str = "", why: str = "") -> None:
        said = ": ".join(filter(None, [f"closed with {code} {reason}".strip(), why]))
        super().__init__(printable(said) if code else "the connection broke")
        self.run_finished = reason == STOP


class Link:
    """`on_wait` is called a few times a second while nothing arrives."""

    def __init__(
        self,
        config: ClientConfig[Any],
        env_id: str,
        action_shape: tuple[int, ...],
        on_wait: Callable[[], None],
    ) -> None:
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
        self._packs, self._openpi = PACKED in self.features, None
        if OPENPI in self.metadata and self.metadata.get("server") == OPENPI:
            is_libero = env_id == "libero-v1"
            self._openpi = OpenPi(
                config, is_libero, action_shape, self._write, self._next_frame, on_wait
            )
            self.features = {REUSE, GROUPS}
            # All that tells one such server from another.
            self.metadata["run_id"] = hashlib.sha256(pack(self.metadata)).hexdigest()[:16]
            self.metadata["replan_steps"] = self._openpi.replan_steps
        elif config.openpi != OpenPiConfig():
            self.close()
            raise PlugRLError("The server speaks PlugRL's protocol; leave out the --openpi flags")

    def _greeting(self) -> dict[str, Any]:
        try:
            metadata = plain.decode_metadata(self._next_frame())
        except ProtocolError as error:
            raise PlugRLError(f"The server does not speak PlugRL's protocol: {error}") from None
        if (version := metadata.get("protocol_version")) not in (None, PROTOCOL_VERSION):
            raise PlugRLError(f"The server speaks protocol {version}, not {PROTOCOL_VERSION}")
        return metadata

    def send(self, feedback: Feedback | None, infer: Infer | None) -> None:
        if self._openpi:
            return self._openpi.send(feedback, infer)
        if infer is None:
            frames = [plain.encode_feedback(feedback, self.features)] if feedback else []
        elif self._packs and feedback is not None and infer.idle is None:
            frames = [packed.encode_step(feedback, infer)]
        else:
            frames = plain.encode_step(feedback, infer, self.features)
        return self._write(frames)

    def _write(self, frames: list[bytes]) -> None:
        self._board.send(self._channel, frames)
        # The server should have all of this group's request before the next group steps.
        while self._channel.unsent and self._channel.is_open:
            self._wait()

    def receive(self) -> Action | Course:
        if self._openpi:
            return self._openpi.receive()
        frame = self._next_frame()
        if frame.startswith(packed.CHUNK_PREFIX):
            return packed.decode_action(frame)
        return plain.decode_action(frame)

    def round_trip(self) -> float:
        """The seconds that the link itself takes, or 0 if the server answers no ping in time.

        Pings go out without waiting for their pongs. A busy server answers all that have come at
        once, so the last of them shows the link alone. But this process may have lost its core just
        then, so pongs must arrive at several times.
        """
        channel, clock = self._channel, time.perf_counter
        channel.round_trips.clear()
        began = due_at = now = clock()
        arrivals = 0
        while arrivals < _ARRIVALS and channel.is_open and now < began + _PING_FOR_S:
            if now >= due_at:
                self._board.ping(channel)
                # Ever sparser, to stay under the server's limit on pings in one read.
                due_at = now + max(_PING_EVERY_S, (now - began) / 32)
            heard = len(channel.round_trips)
            self._board.wait(due_at - now)
            arrivals, now = arrivals + (len(channel.round_trips) > heard), clock()
        return min(channel.round_trips, default=0.0)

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
            lines = "\n".join(map(printable, frame.splitlines()[-100:]))
            raise PlugRLError(f"The server says: {lines}")
        return frame

    def _wait(self) -> None:
        if not self._board.wait(0.1):
            self._on_wait()

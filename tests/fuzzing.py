"""Turns any bytes into a client's conversation with real servers, and checks that they survive it.

The bytes choose legal messages, and then what to spoil: a value, the encoding or the framing.
Zeros choose what is legal, so a short input still gets deep into a conversation.
"""

import contextlib
import itertools
import logging
import socket
import struct

import numpy as np
from websockets.frames import Frame, Opcode

from plugrl_protocol import messages, packed, plain
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.run_folder import RunFolder
from plugrl_protocol.messages import Endings, Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, Rows
from plugrl_protocol.spaces import ActionSpace, Announcement
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.algorithm.configs import DummyConfig, EvalConfig
from plugrl_server.algorithm.on_policy_algorithm import PPOConfig
from plugrl_server.config import ServerConfig
from plugrl_server.policy.configs import DummyPolicyConfig, GaussianConfig
from plugrl_server.run import Run
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.server import Server

HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
_NUMBERS = (0, 1, -1, 2, 255, 256, MAX_ENVS - 1, MAX_ENVS, 2**31, 2**63 - 1, -(2**63), 2**64 - 1)
_FLOATS = (0.5, 9e14, -9e14, 3e38, 1e300, -1e308, np.nan, np.inf, -np.inf)
_OTHERS = (None, True, "", "x", "<f4", "<U0", "|O", "feedback", b"", b"\xff" * 8, [], {}, [[]])
_TYPES = ("<i8", "<f8", "?", "u1", ">i2", "<u8", "<f2", ">f4", "<U1")
_KEYS = ("reuse", "idle", "group", "steps", "success", "episode_seeds", "announce", b"__ndarray__")
_DEEP = b"a stand-in for lists that are nested too deeply to encode"


def frame(data, opcode=Opcode.BINARY, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        return next(self._bytes, 0) % count

    def pick(self, options):
        return options[self.below(len(options))]

    def rarely(self):
        return self.below(8) == 7

    def raw(self):
        return bytes(itertools.islice(self._bytes, self.below(16)))

    def value(self, old):
        """Something to stand where `old` did."""
        kind = self.below(6)
        if kind < 3 and isinstance(old, bytes) and len(old) % 8 == 0:  # A packed column.
            return self._array(np.frombuffer(old, self.pick(_TYPES[:2])), 0).tobytes()
        if kind < 3 and isinstance(old, np.ndarray) and old.dtype.kind != "U":
            return self._array(old, kind)
        if kind == 3:
            shape = [self.below(4) for _ in range(self.below(4))]
            return np.ones(shape, self.pick(_TYPES))
        return self.pick((*_NUMBERS, *_FLOATS, *_OTHERS, _DEEP, [old], np.float32(1)))

    def _array(self, old, kind):
        if kind == 1:
            return old.astype(self.pick(_TYPES))
        if kind == 2:
            return self.pick((old[None], old.ravel()[1:], old.ravel(), old.T, np.tile(old, 2)))
        new = old.copy()
        if new.size:
            new.flat[self.below(new.size)] = np.array(self.pick(_NUMBERS + _FLOATS)).astype(
                old.dtype
            )
        return new

    def spoil_value(self, message):
        tree = unpack(message)
        places = list(_places(tree))
        parent, key = self.pick(places)
        if isinstance(parent, dict) and self.rarely():
            parent[self.pick(_KEYS)] = self.value(parent[key])
        elif self.rarely():
            del parent[key]
        else:
            parent[key] = self.value(parent[key])
        return pack(tree).replace(pack(_DEEP), b"\x91" * 1000 + b"\x00")

    def spoil_bytes(self, data):
        at = (256 * self.below(256) + self.below(256)) % (len(data) + 1)
        return data[:at] + self.raw() + data[at + self.pick((1, 0, 2, 8, len(data))) :]

    def framed(self, message):
        if self.rarely():
            message = self.spoil_value(message)
        if self.below(16) == 15:
            message = self.spoil_bytes(message)
        match self.below(32):
            case 28:
                cut, ping = self.below(256), frame(self.raw(), Opcode.PING)
                return frame(message[:cut], fin=False) + ping + frame(message[cut:], Opcode.CONT)
            case 29:
                header = bytes([self.below(256), self.below(256)])
                return header + self.raw() + frame(message)
            case 30:
                return frame(self.raw(), self.pick(list(Opcode))) + frame(message)
            case 31:
                return self.spoil_bytes(frame(message))
        return frame(message)


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _observation(count):
    images = {"camera": np.zeros((count, 1, 2, 1), np.uint8)}
    return Observation(images, {"obs": np.full((count, 3), 0.5)}, "task")


def conversation(choices, assigns):
    """The messages of a legal client's rounds, unless `choices` has it break a rule."""
    space = ActionSpace.assumed(2, choices.rarely())
    announcement = Announcement("env", space, (4, 4)) if choices.below(2) else None
    features, running = {messages.EPISODES} if choices.below(2) else set(), {}
    while True:
        group = choices.below(2)
        slots = np.array(choices.pick(([0, 1], [0], [3, 1, 0], [0, 1, 2, 3]))) + 4 * group
        rows, feedback = running.pop(group, None), None
        if choices.below(32) == 31:
            rows = None if rows else Rows.of(slots)  # Out of turn.
        if rows is None and assigns:
            none = Rows.span(0, 0)
            nothing = Fresh(none.ids, _observation(0), none.ids, none.ids)
            named = announcement or Announcement("env", space, (4, 4))
            wish = Infer(none, nothing, none.ids, group, Rows.of(slots), named)
            yield plain.encode_step(None, wish, features)
        new = np.arange(len(slots))
        if rows is not None:
            slots, new = rows.ids, np.arange(choices.below(2))
            ones = np.ones(len(new))
            endings = Endings(new, ones > 0, ones < 0, ones, ones, ones) if len(new) else None
            seen, rewards = _observation(rows.count), np.ones(rows.count)
            feedback = Feedback(rows, seen, rewards, 1, endings, 0 * slots, group)
        fresh = Fresh(new, _observation(len(new)), 0 * new, new) if len(new) else None
        running[group] = Rows.of(slots)
        infer = Infer(running[group], fresh, 0 * slots, group, None, announcement)
        announcement = None
        if feedback is not None and choices.below(2):
            yield [packed.encode_step(feedback, infer)]
        else:
            yield plain.encode_step(feedback, infer, features)


class _Idle(BaseException):
    pass


class _Board(Switchboard):
    """Breaks out of the server's loop once it has nothing to do."""

    def wait(self, timeout):
        if news := super().wait(0):
            return news
        raise _Idle


class Target(logging.Handler):
    """A server on loopback that runs on this thread, and a well-behaved client of it."""

    def __init__(self, stack, policy, algo):
        super().__init__(logging.WARNING)
        quiet = {"show_progress_bar": False, "show_metric_table": False}
        config = ServerConfig(policy=policy, algo=algo, port=0, max_message_mib=1, **quiet)
        self._listener = stack.enter_context(contextlib.closing(Listener(config)))
        folder = stack.enter_context(RunFolder(config, "server", "fuzz", lambda _: []).claimed())
        self.run = stack.enter_context(contextlib.closing(Run(config, folder, None)))
        self._board, self._complaints = _Board(config.buffered_bytes), []
        stack.callback(self._close)
        self._board.listen(self._listener.fileno(), self._listener.accept)
        self._server = Server(self._board, self.run, config, Signals())
        self._assigns = getattr(algo, "assign_episodes", False)
        self._witness = stack.enter_context(self._connect())
        self._rounds = conversation(Choices(b""), self._assigns)
        self._exchange(self._witness, HANDSHAKE)
        self._check_witness()

    def emit(self, record):
        self._complaints.append(record.getMessage())

    def _close(self):
        with contextlib.suppress(_Idle):
            self._board.close(messages.GOING_AWAY)

    def _connect(self):
        client = socket.create_connection(("127.0.0.1", self._listener.port))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Without TIME_WAIT, or a long run would use up the ports.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.setblocking(False)
        return client

    def _serve(self):
        with contextlib.suppress(_Idle):
            self._server.serve()

    def _exchange(self, client, data):
        """The server's answer, or None if it has hung up."""
        try:
            client.send(data)
            self._serve()
            return client.recv(2**16) or None
        except BlockingIOError:
            return b""
        except ConnectionError:
            return None

    def _check_witness(self):
        answer = self._exchange(self._witness, b"".join(map(frame, next(self._rounds))))
        assert answer and b"action" in answer, f"the well-behaved client got {answer}"

    def play(self, choices):
        logging.getLogger("plugrl_server").handlers, self._complaints = [self], []
        with self._connect() as client:
            handshake = HANDSHAKE
            if choices.below(16) == 15:
                handshake = choices.spoil_bytes(handshake)
            self._exchange(client, handshake)
            rounds = conversation(choices, self._assigns)
            for sent in itertools.islice(rounds, 1 + choices.below(8)):
                data = b"".join(map(choices.framed, sent))
                if choices.rarely():
                    cut = choices.below(16)
                    self._exchange(client, data[:cut])
                    data = data[cut:]
                if self._exchange(client, data) is None or self._complaints:
                    break
        self._serve()
        self._check_witness()
        assert len(self._board.held_bytes()) == len(self._server._peers) == 1, "a client stayed"
        for line in self._complaints:
            assert "Traceback" not in line and "The update" not in line, line


@contextlib.contextmanager
def servers():
    """Gives the function to fuzz. The servers write into `runs/` of the working directory."""
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        ppo = PPOConfig(global_steps=10**12, buffer_size=256, batch_size=256, update_epochs=1)
        targets = [
            Target(stack, GaussianConfig(action_dim=2, image_keys=()), ppo),
            Target(stack, DummyPolicyConfig(), DummyConfig(fake_learn_freq=64)),
            Target(stack, DummyPolicyConfig(), EvalConfig(num_episodes=10**12)),
            Target(
                stack, DummyPolicyConfig(), EvalConfig(num_episodes=10**12, assign_episodes=True)
            ),
        ]

        def play(data):
            choices = Choices(data)
            choices.pick(targets).play(choices)

        yield play

"""What one client can cost a server: its own connection, while another carries on."""

import contextlib
import socket
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from fuzzing import HANDSHAKE, frame
from support import PlainClient, Shell, until
from websockets.frames import Opcode

from plugrl_env_client.runner.dial import dial, locate
from plugrl_protocol import packed
from plugrl_protocol.codec import pack
from plugrl_protocol.messages import Endings, Feedback, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, Rows
from plugrl_protocol.switchboard import Switchboard

pytestmark = pytest.mark.slow
RESYNC = 1001, "plugrl-server-resync"
CAMERAS = "screen-v1 --num-envs 64 --env.height 224 --env.width 224 --env.keys base wrist"


def carry_on(client):
    assert client.infer([0]).shape[1] == 1
    client.feedback([0])


def refusal(client):
    text = client.socket.recv(10)
    assert client.closing()[0] == 1008
    return text


def peak_mib(server):
    with Path(f"/proc/{server.popen.pid}/status").open() as status:
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Shell(tmp_path_factory.mktemp("limits"))) as shell:
        server = shell.server("dummy-policy dummy --algo.fake-learn-freq 8 --max-message-mib 16")
        with PlainClient(server.port) as good:
            yield server, good


@pytest.fixture
def server(shared):
    """One that must still serve its other client afterwards, and not have grown much."""
    server, good = shared
    yield server
    carry_on(good)
    assert "Traceback" not in server.err and peak_mib(server) < 200


def infer(envs=(0,), states=None, images=None, **more):
    data = {"images": images or {}, "states": states or {}, "text": None}
    indices = {"env_indices": np.array(envs), "step_ids": np.zeros(len(envs), int)}
    return pack({"message_type": "infer", "data": data} | indices | more)


def header(**changes):
    fields = {"__ndarray__": True, "data": b"1234", "dtype": "<f4", "shape": [1, 1]} | changes
    return {"obs": {key.encode(): value for key, value in fields.items()}}


LONG_LIST = b"\xdd" + struct.pack("!I", MAX_ENVS)
BROKEN = {
    "undecodable": (b"\xc1", "does not decode"),
    "cut short": (infer()[:-1], "does not decode"),
    "text": ("hello", "text frame"),
    "nested": (b"\x91" * 10**5, "does not decode"),
    "a nested type": (b"\x81" + pack("message_type") + b"\x91" * 1000 + b"\x00", "got a list"),
    "lists that are only promised": ((LONG_LIST * 1000).ljust(MAX_ENVS, b"\0"), "values"),
    "lists in unfinished lists": ((LONG_LIST + b"\xa2ab" * (MAX_ENVS - 1)) * 20, "values"),
    "a terabyte by its header": (infer(states=header(shape=[1, 2**38])), "does not decode"),
    "a pickle": (infer(states=header(dtype="|O")), "cannot travel"),
    "too many rows": (infer(states={"obs": np.zeros((2, 4))}), "must be 1 rows"),
    "a float image": (infer(images={"a": np.zeros((1, 2, 2, 3))}), "must be uint8"),
    "a high index": (infer([2**40]), "env indices must be"),
    "an array for an announcement": (infer(announce=np.ones(2)), "announce is malformed"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_message_is_answered_with_why(server, name):
    message, why = BROKEN[name]
    with PlainClient(server.port) as stock:
        stock.socket.send(message)
        assert stock.closing() == RESYNC
    if isinstance(message, bytes):
        board = Switchboard()
        ours = dial(board, locate("127.0.0.1", server.port), 10, lambda: None)
        board.send(ours, [message])
        until(lambda: board.wait(0.1) is not None and ours.protocol.close_rcvd)
        board.close(1000)
        assert why in ours.why
    assert why in server.err.splitlines()[-1]


def test_an_ending_without_a_flag_would_join_two_episodes(server):
    rows, zero = Rows.span(0, 1), np.zeros(1, int)
    feedback = Feedback(rows, Observation({}, {}), np.ones(1), 1, Endings(*[zero] * 6))
    with PlainClient(server.port) as bad:
        bad.infer([0])
        bad.socket.send(packed.encode_step(feedback, Infer(Rows.span(0, 0))))
        assert bad.closing() == RESYNC
    server.expect("terminated or truncated")


@pytest.mark.parametrize(("reward", "why"), [(np.nan, "not finite"), (-1e20, "too large")])
def test_a_reward_that_would_spoil_an_update_is_refused(server, reward, why):
    with PlainClient(server.port) as bad:
        bad.infer([0])
        bad.feedback([0], reward=reward)
        assert why in refusal(bad)


def test_a_small_message_cannot_ask_for_large_tables(server):
    with PlainClient(server.port) as bad:
        bad.ask([MAX_ENVS - 1])
        assert "262,144 envs need 56 MiB, over the limit of 16" in refusal(bad)


def test_64_envs_with_two_cameras_pass_the_default_limit_and_learn_of_a_lower_one(
    shell, server, dummy_port
):
    shell.client(dummy_port, f"{CAMERAS} --num-episodes 64 --exp-name c").wait()
    assert len(shell.episodes("c")) == 64
    error = shell.client(server.port, f"{CAMERAS} --num-episodes 64").error()
    assert "A message of 19," in error and "16,777,216" in error and "--max-message-mib" in error


def test_fragments_count_towards_the_limit(server):
    with PlainClient(server.port) as bad:
        bad.socket.socket.sendall(frame(bytes(2**23), fin=False) + b"\x80\xff")
        bad.socket.socket.sendall(struct.pack("!Q4x", 2**23 + 1))
        code, reason = bad.closing()
    assert code == 1009 and "16,777,217 bytes" in reason


@pytest.mark.parametrize("opcode", [Opcode.PING, Opcode.CONT])
def test_a_flood_of_pings_or_fragments(server, opcode):
    flood = frame(b"", fin=False) + frame(b"x", opcode, fin=opcode is Opcode.PING) * 2000
    with PlainClient(server.port) as bad:
        bad.socket.socket.sendall(flood)
        assert bad.closing() == (1008, "Too many pings or fragments")


def test_silent_slow_and_deaf_clients_hold_up_nobody(shared, server):
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", server.port
        silent, halting, slow, deaf = (
            stack.enter_context(socket.create_connection(address, 30)) for _ in range(4)
        )
        halting.sendall(HANDSHAKE[:20])
        deaf.sendall(HANDSHAKE + frame(infer(range(70_000))))  # Its answer has 8 MB.
        slow.sendall(HANDSHAKE)
        for byte in frame(infer()):
            slow.send(bytes([byte]))
            carry_on(shared[1])
        heard = bytearray()
        until(lambda: heard.extend(slow.recv(9999)) or b"env_ids" in heard)
        assert silent.recv(1) == halting.recv(1) == b"", "a handshake has 10 s"


def test_what_follows_a_failed_handshake_is_not_parsed(shared, server):
    began = time.monotonic()
    for _ in range(100):
        with socket.create_connection(("127.0.0.1", server.port)) as bad:
            bad.send(b"\n" * 2**16)
            carry_on(shared[1])
    assert time.monotonic() - began < 5, "line by line, this takes over 10 s"


def test_max_connections_drops_an_idle_one_first_and_then_refuses(shell):
    port = shell.server("dummy-policy dummy --max-connections 2").port
    with PlainClient(port) as good, PlainClient(port) as idle:
        carry_on(good)
        with PlainClient(port) as second:
            assert "--max-connections of 2" in refusal(idle)
            carry_on(second)
            assert "--max-connections of 2" in shell.client(port, "probe-v1").error()
            carry_on(good)


def test_max_buffered_mib_sheds_whoever_holds_most(shell):
    server = shell.server("dummy-policy dummy --max-buffered-mib 16")
    with PlainClient(server.port) as good, contextlib.ExitStack() as stack:
        with PlainClient(server.port) as unfinished:
            unfinished.socket.socket.sendall(struct.pack("!BBQ4x", 0x82, 0xFF, 2**29))
            unfinished.socket.socket.sendall(bytes(2**24))
            assert "--max-buffered-mib" in unfinished.socket.recv(10)
        greedy = [stack.enter_context(PlainClient(server.port)) for _ in range(6)]
        for client in greedy[:3]:
            carry_on(client)
        for client in greedy:
            client.ask([MAX_ENVS - 1])
        # None of them gets an action first.
        assert all("--max-buffered-mib" in refusal(client) for client in greedy)
        carry_on(good)


def test_hoarded_episodes_go_to_a_client_that_plays_them(shell):
    flags = "--algo.num-episodes 4 --algo.assign-episodes --hoard-timeout 1"
    server = shell.server(f"dummy-policy eval {flags} --exp-name s")
    space = {"shape": [], "low": [0], "high": [1], "discrete": True}
    announce = {"env": "hoarder", "action_space": space, "group_sizes": [3]}
    with PlainClient(server.port) as hoarder:
        hoarder.ask(np.zeros(0, int), idle=np.arange(3), announce=announce)
        assert len(hoarder.receive()["assign"]["episode_ids"]) == 3
        shell.client(server.port, "luck-v1 --exp-name c").wait()
        assert hoarder.closing() == (1001, "Feedback timeout")
    server.wait()
    assert shell.episodes("c", "episode") == [(0,), (1,), (2,), (3,)]


def test_strays_do_not_shape_the_policy_and_a_traceback_stays_on_the_server(shell):
    line = "python -m faulty_server gaussian-policy ppo --exp-name s --port 0"
    server = shell.start(line, FAULT="act")
    for size, value, why in (2**17 + 1, 0, "takes 131,072"), (5, np.nan, "finite"):
        with PlainClient(server.port, size) as stray:
            stray.ask([0], value)
            assert why in refusal(stray)
    space = {"shape": [2], "low": [0, 0], "high": [1, 1]}
    with PlainClient(server.port, 7) as stray:
        stray.infer([0], announce={"env": "stray", "action_space": space, "group_sizes": [1]})
    server.expect("Client 2 left")

    with PlainClient(server.port) as good:
        assert good.infer([1]).shape == (1, 1, 6)
        good.feedback([1])
        assert shell.json("s/server_config.json")["env"] is None
        with PlainClient(server.port) as huge:
            huge.ask([0], 1e20)
            assert "too large to learn from" in refusal(huge)
        with PlainClient(server.port) as unlucky:
            unlucky.ask([0], 13)
            assert unlucky.closing() == (1011, "Internal server error.")
        carry_on(good)
    assert "Traceback" in server.err and "a secret of the server's" in server.err

"""How a client finds, keeps and loses a server."""

import socket
import ssl
import subprocess
import sys
import time

import numpy as np
import pytest
from support import PLUGINS, WAIT_S, relay, stock_server, until

from plugrl_env_client.runner.dial import locate
from plugrl_protocol import plain
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.messages import (
    ANNOUNCE,
    ASSIGN,
    LASTING_IDLE,
    STEER,
    STOP,
    Action,
    Assignment,
    Course,
)

SMALL = "dummy-v1 --env.img-width 8 --env.img-height 8 --num-envs 3 --runner.seed 0"


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("gpu-box", ("gpu-box", 8000, False)),
        ("0.0.0.0", ("127.0.0.1", 8000, False)),
        ("::1", ("::1", 8000, False)),
        ("[::1]", ("::1", 8000, False)),
        ("ws://gpu-box:9/path", ("gpu-box", 9, False)),
        ("ws://gpu-box", ("gpu-box", 8000, False)),
        ("wss://gpu-box", ("gpu-box", 443, True)),
    ],
)
def test_forms_of_the_host(host, expected):
    uri = locate(host, 8000)
    assert (uri.host, uri.port, uri.secure) == expected


@pytest.mark.slow
def test_a_refusing_a_silent_and_a_foreign_server_get_their_own_errors(shell):
    def error(port):
        return shell.client(port, "probe-v1 --connect-timeout 1").error()

    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert "No server at 127.0.0.1" in error(held.getsockname()[1])
        held.listen()
        assert "said nothing" in error(held.getsockname()[1])
    with stock_server(None, process_request=lambda c, r: c.respond(404, "no")) as port:
        assert "is not a PlugRL server" in error(port)
    with stock_server(lambda socket: (socket.send(pack([])), socket.recv())) as port:
        assert "does not speak PlugRL's protocol" in error(port)
    assert not list(shell.path("").iterdir())


@pytest.mark.slow
def test_a_wrong_key_is_not_tried_again_and_proxy_variables_are_ignored(shell):
    port = shell.server(PLUGRL_API_KEY="right").port
    assert "refused the API key" in shell.client(port, "probe-v1", PLUGRL_API_KEY="wrong").error()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = [f"{scheme}_proxy" for scheme in ("ws", "http", "https", "socks", "all")]
        names += [name.upper() for name in names]
        variables = dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        variables |= {"no_proxy": "", "NO_PROXY": "", "PLUGRL_API_KEY": "right"}
        shell.client(port, "probe-v1 --connect-timeout 5", **variables).wait()


@pytest.mark.slow
def test_attempts_back_off_until_the_deadline(shell):
    attempts = []

    def unavailable(connection, request):
        attempts.append(time.monotonic())
        return connection.respond(503, "later")

    with stock_server(None, process_request=unavailable) as port:
        assert "after 2 s" in shell.client(port, "probe-v1 --connect-timeout 2").error()
    assert 3 <= len(attempts) <= 10 and np.diff(attempts).max() > 0.3


CABLE_PULLED = """
import contextlib, pathlib, subprocess, time
from support import Shell, until

def link(state):
    subprocess.run(["ip", "link", "set", "lo", state], check=True)

link("up")
with contextlib.closing(Shell(pathlib.Path.cwd())) as shell:
    server = shell.server("dummy-policy dummy --peer-timeout 2")
    flags = "probe-v1 --num-episodes 999999999 --peer-timeout 2 --exp-name a"
    client = shell.client(server.port, flags)
    until(lambda: shell.has_rows("a/episodes.jsonl"))
    link("down")
    began = time.monotonic()
    server.expect("Client 0 left")
    client.expect("Lost the server")
    assert 1 < time.monotonic() - began < 15
    link("up")
    server.expect("Client 1 joined")
    client.stop()
    assert shell.json("a/summary.json")["reconnects"] == 1
"""


@pytest.mark.slow
def test_both_sides_notice_a_peer_that_has_vanished(tmp_path, monkeypatch):
    if subprocess.run("unshare -rn ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS.parent))
    subprocess.run(["unshare", "-rn", sys.executable, "-c", CABLE_PULLED], cwd=tmp_path, check=True)


def test_a_client_waits_for_its_server_and_for_the_next(shell):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        flags = "probe-v1 --num-episodes 8 --reconnect-on-server-stop --exp-name a"
        client = shell.client(port, flags)
        client.expect("Waiting for a server.*plugrl-run-server")
    shell.server("dummy-policy eval --algo.num-episodes 3", port).wait()
    shell.server("dummy-policy dummy --policy.action-horizon 1", port)
    client.wait()
    assert shell.episodes("a", "episode", "length") == [(i, 3) for i in range(8)]


@pytest.mark.slow
def test_a_client_with_no_count_follows_each_new_run(shell):
    first = shell.server("categorical-policy ppo --algo.buffer-size 64 --algo.train-itrs 1")
    client = shell.client(
        first.port, "luck-v1 --num-envs 2 --reconnect-on-server-stop --exp-name a"
    )
    first.wait()
    shell.server(
        "dummy-policy eval --algo.num-episodes 3 --algo.assign-episodes", first.port
    ).wait()
    shell.server("dummy-policy dummy", first.port)
    assert "warning" not in client.wait().err


def greet(socket, *features, **more):
    """Returns the client's first request."""
    socket.send(plain.encode_metadata({"features": [ANNOUNCE, *features]} | more))
    return plain.decode_request(socket.recv(WAIT_S))


def answer(socket, infer, horizon=1, assignment=None):
    chunk = np.zeros((horizon, infer.rows.count, 3))
    socket.send(plain.encode_action(Action(chunk, rows=infer.rows, assignment=assignment)))
    if infer.rows.count:
        socket.recv(WAIT_S)  # The feedback.
    return plain.decode_request(socket.recv(WAIT_S))


@pytest.mark.slow
def test_a_client_follows_training_runs_that_choose_episodes_in_other_ways(shell):
    runs, asked = [[ASSIGN], [], [ASSIGN], [STEER], []], []

    def handler(socket):
        features = runs[len(asked)]
        infer = greet(socket, *features, training=True, run_id=len(asked))
        if features == [STEER]:
            socket.send(plain.encode_course(Course(np.arange(1), np.arange(1), 1, 0)))
            socket.recv(WAIT_S)
        elif infer.rows.count:
            answer(socket, answer(socket, answer(socket, infer)))
        asked.append(infer.rows.count)
        socket.close(1001, STOP * (len(asked) == len(runs)))

    with stock_server(handler) as port:
        shell.client(port, "probe-v1 --num-envs 2 --exp-name a").wait()
    assert asked == [0, 2, 0, 2, 2]
    first, second = shell.episodes("a", "episode")
    assert first != second


@pytest.mark.slow
def test_a_slot_that_ends_in_the_middle_of_a_chunk_is_called_idle_at_once(shell):
    idle = []

    def handler(socket):
        slots = np.arange(3)
        infer = answer(socket, greet(socket, ASSIGN, LASTING_IDLE), 1, Assignment(*[slots] * 3))
        infer = answer(socket, infer, horizon=4)  # Only slot 0 ends, after three steps.
        idle.append(infer.idle and infer.idle.ids.tolist())
        socket.close(1001, STOP)

    with stock_server(handler) as port:
        shell.client(port, "whole-v1 --num-envs 3").wait()
    assert idle == [[0]]


def test_broken_episodes_are_run_again_from_their_seeds(shell, dummy_port):
    shell.client(dummy_port, f"{SMALL} --num-episodes 9 --exp-name whole").wait()
    with relay(dummy_port, cut_after=(5, 30)) as port:
        shell.client(port, f"{SMALL} --num-episodes 9 --exp-name cut").wait()
    keys = "episode", "return", "length"
    assert shell.episodes("cut", *keys) == shell.episodes("whole", *keys)
    summary = shell.json("cut/summary.json")
    assert summary["reconnects"] == 2 and summary["errors"] >= 3


def test_reconnecting_has_a_limit(shell, dummy_port):
    with relay(dummy_port, cut_after=[0] * 99) as port:
        client = shell.client(port, "probe-v1").wait(1)
    assert "error: Gave up after 5 connections" in client.err


def test_an_evaluation_does_not_mix_two_policies(shell):
    first = shell.server()
    client = shell.client(first.port, "probe-v1 --num-episodes 1000000000 --exp-name a")
    until(lambda: shell.has_rows("a/episodes.jsonl"))
    first.stop()
    shell.server("dummy-policy dummy --policy.action-horizon 2", first.port)
    assert "another policy" in client.wait(1).err


@pytest.mark.slow
def test_a_long_env_step_still_answers_pings(shell, dummy_port):
    with relay(dummy_port, ping_interval=0.2, ping_timeout=1.5) as port:
        flags = "--env.step-seconds 2.5 --env.max-episode-steps 2 --runner.replan-steps 1"
        shell.client(port, f"whole-v1 {flags} --exp-name a").wait()
    assert shell.json("a/summary.json")["reconnects"] == 0


def test_wss_checks_the_certificate_and_carries_large_messages(shell, dummy_port):
    key, cert = shell.folder / "key.pem", shell.folder / "cert.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    with relay(dummy_port, ssl=context) as port:
        flags = (
            f"dummy-v1 --num-envs 64 --env.max-episode-steps 6 --server-host wss://127.0.0.1:{port}"
        )
        assert "certificate" in shell.client(1, flags).error()
        shell.client(1, f"{flags} --exp-name a", SSL_CERT_FILE=str(cert)).wait()
    assert len(shell.episodes("a")) == 64


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("Traceback: boom", "The server says: Traceback: boom"),
        (np.zeros((4, 1, 7)), "does not fit probe-v1"),
        (np.full((4, 1, 3), 1e300), "not finite"),
        (np.full((4, 1), 5), "does not fit luck-v1"),
    ],
)
def test_a_plain_servers_bad_answer_is_fatal(shell, reply, problem):
    def handler(socket):
        socket.send(pack({"message_type": "metadata", "data": {}}))
        socket.recv()
        action = {"message_type": "action", "data": {"action": reply}}
        socket.send(reply if isinstance(reply, str) else pack(action))
        socket.recv()

    with stock_server(handler) as port:
        assert problem in shell.client(port, "luck-v1" if "luck" in problem else "probe-v1").error()


def test_actions_are_routed_by_env_id(shell):
    applied = []

    def handler(socket):
        socket.send(pack({"message_type": "metadata", "data": {}}))
        ids = unpack(socket.recv())["env_indices"][[2, 0, 1]]
        data = {"env_ids": ids, "action": np.broadcast_to(ids[:, None], (1, 3, 3)) * 10.0}
        socket.send(pack({"message_type": "action", "data": data}))
        applied.extend(unpack(socket.recv())["data"]["obs"]["states"]["a"][:, 0])
        socket.close(1001, "plugrl-server-stop")

    with stock_server(handler) as port:
        shell.client(port, "probe-v1 --num-envs 3").wait()
    assert applied == [0, 10, 20]

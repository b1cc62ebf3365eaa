"""More groups on a slow link, and only there."""

import contextlib
import re
import socket
import threading
import time

import pytest
from support import PLUGINS, stock_server
from tcp_relay import Relay
from websockets.server import ServerProtocol

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.runner.link import Link
from plugrl_env_client.runner.overlap import Overlap
from plugrl_env_client.runner.reports import Timing
from plugrl_protocol import plain
from plugrl_server.checkpoints import MODEL

ENV = f"{PLUGINS / 'distant_env.py'}:distant-v1 --num-envs 17"
FAR = "--env.row-seconds 0.003 --env.round-trip 0.06"
OUTCOME = "episode", "return", "length"
slow = pytest.mark.slow


def most_groups(shell, name):
    log = shell.path(f"{name}/logs/client.log").read_text()
    return max(map(int, re.findall(r"now play in (\d+) groups", log)), default=None)


@pytest.mark.parametrize(
    ("step_ms", "link_ms", "policy_ms", "expected"),
    [
        (22, 20, 1, 16),
        (60, 20, 1, 2),  # One group's step covers the wait.
        (30, 20, 1, 4),
        (0.5, 20, 0.2, 2),  # The link is the limit, however the envs are split.
        (22, 20, 50, 2),
        (22, 20, 8, 4),
        (22, 0.1, 20, 2),
        (1, 2, 0.1, 2),
    ],
)
def test_groups_double_while_that_pays(step_ms, link_ms, policy_ms, expected):
    timing, groups = Timing(), 2
    overlap = Overlap(timing, lambda: link_ms / 1000)
    for _ in range(10):
        idle_ms = max(0, link_ms + policy_ms - step_ms * (1 - 1 / groups))
        timing.feedback_calls += 5 * groups
        timing.env_step_s += 5 * step_ms / 1000
        timing.infer_wait_s += 5 * idle_ms / 1000
        groups *= 1 + overlap.wants_more(groups)
    assert groups == expected


def linked(port):
    config = ClientConfig(env=None, server_port=port)
    return contextlib.closing(Link(config, "", (1,), lambda: None))


def test_one_burst_of_late_pongs_is_not_taken_for_a_slow_link():
    def stall(listener):
        stream, protocol = listener.accept()[0], ServerProtocol()
        with stream:
            while not (events := protocol.events_received()):
                protocol.receive_data(stream.recv(4096))
            protocol.send_response(protocol.accept(events[0]))
            protocol.send_binary(plain.encode_metadata({}))
            stream.sendall(b"".join(protocol.data_to_send()))
            while len(events) < 30:
                protocol.receive_data(stream.recv(4096))
                events += protocol.events_received()
            time.sleep(0.3)
            stream.sendall(b"".join(protocol.data_to_send()))
            time.sleep(0.05)
            while protocol.close_rcvd is None and (data := stream.recv(4096)):
                protocol.receive_data(data)
                stream.sendall(b"".join(protocol.data_to_send()))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=stall, args=[listener], daemon=True).start()
        with linked(listener.getsockname()[1]) as link:
            assert 0 < link.round_trip() < 0.3


def test_the_round_trip_is_the_links_and_not_a_busy_servers():
    done = threading.Event()

    def busy(client):
        client.send(plain.encode_metadata({}))
        while not done.is_set():
            with client.protocol_mutex:  # It reads nothing meanwhile.
                time.sleep(0.4)
            time.sleep(0.02)

    with stock_server(busy) as port, Relay(port, 0.3) as relay:
        with linked(port) as near, linked(relay.port) as far:
            trips = near.round_trip(), far.round_trip()
            done.set()
        assert 0 < trips[0] < 0.3 <= trips[1]


@pytest.mark.parametrize(
    ("server", "flags"),
    [
        ("dummy", "--num-episodes 90 --runner.seed 3"),
        pytest.param(
            "dummy", "--num-episodes 90 --runner.seed 3 --no-reuse-feedback-obs", marks=slow
        ),
        pytest.param("eval --algo.num-episodes 90 --algo.assign-episodes", "", marks=slow),
    ],
)
def test_a_slow_link_gets_more_groups_and_the_same_episodes(shell, server, flags):
    for name, more in {"near": "", "far": FAR}.items():
        port = shell.server(f"dummy-policy {server} --policy.action-horizon 1").port
        shell.client(port, f"{ENV} {flags} {more} --exp-name {name}").wait()
    assert most_groups(shell, "near") is None and most_groups(shell, "far") >= 4
    assert len(expected := shell.episodes("near", *OUTCOME)) == 90
    assert shell.episodes("far", *OUTCOME) == expected
    assert shell.json("far/summary.json")["reconnects"] == 0


@slow
def test_the_flag_fixes_the_groups(shell, dummy_port):
    flags = f"{ENV} {FAR} --num-episodes 50 --runner.replan-steps 1 --runner.groups 2 --exp-name a"
    shell.client(dummy_port, flags).wait()
    assert most_groups(shell, "a") is None


@slow
def test_plugrl_train_learns_the_same_over_a_slow_link(shell):
    line = f"plugrl train {ENV} --algo.buffer-size 340 --algo.train-itrs 2"
    for name, more in {"near": "", "far": FAR}.items():
        shell.run(f"{line} {more} --exp-name {name}")
    near, far = (shell.path(f"{x}/checkpoints/680/{MODEL}").read_bytes() for x in ("near", "far"))
    assert near == far and most_groups(shell, "far") is None

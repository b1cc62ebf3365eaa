"""Our client against an openpi server."""

import contextlib
import itertools
import time

import numpy as np
import pytest
from openpi_peers import OpenPiServer
from support import stock_server

from plugrl_protocol.codec import pack

slow = pytest.mark.slow
INLINE = "--runner.start-method inline"
ROBOT = "dummy-v1 --env.terminated-prob 0"
CARTPOLE = "gym-v1 --env.name CartPole-v1"
OUTCOME = "episode", "return", "length"


def still(request):
    return np.zeros((10, 7))


def balance(request):
    """Good enough for episodes of different lengths, in which every action matters."""
    return np.full((3, 1), float(request["obs"][2] > 0))


def described(request):
    return {k: x if isinstance(x, str) else (x.dtype.name, x.shape) for k, x in request.items()}


def test_chunks_run_in_order_and_states_go_by_their_own_names(shell):
    def count(request):
        return np.full((4, 3), 0.1) * (request["t"] + np.arange(1, 5)[:, None])

    metadata = {"reset_pose": np.array([0.5, np.nan]), "raw": b"\xff", "training": True}
    with OpenPiServer(count, metadata) as server:
        flags = f"--num-envs 3 --runner.replan-steps 2 --exp-name a {INLINE}"
        shell.client(server.port, f"probe-v1 {flags}").wait()
    assert shell.episodes("a", "length") == [(3,), (5,), (7,)]
    assert [request["t"][0] for request in server.requests] == [0, 0, 0, 2, 2, 2, 4, 4, 6]
    for request in server.requests:
        assert request.keys() == {"t", "a", "prompt"} and request["prompt"] == "probe"
        np.testing.assert_allclose(request["a"], np.full(3, 0.1) * request["t"], rtol=1e-6)


def test_keys_can_be_mapped_and_states_joined(shell):
    keys = "cam=images.wrist observation/state=states.joint_angles+states.robot_state task=text"
    keys += " joints=states.joint_angles"
    with OpenPiServer(still) as server:
        flags = f"--runner.max-episode-steps 11 --openpi.keys {keys} {INLINE}"
        shell.client(server.port, f"{ROBOT} {flags}").wait()
    first, second = server.requests
    assert described(first) == described(second)
    assert described(first) == {
        "cam": ("uint8", (112, 112, 3)),
        "observation/state": ("float32", (15,)),
        "joints": ("float32", (5,)),
        "task": "do something",
    }
    assert (first["observation/state"][:5] == first["joints"]).all()
    assert (first["cam"] != second["cam"]).any()


@slow
def test_the_libero_preset_serves_any_env_with_those_parts(shell):
    (shell.folder / "arm.py").write_text(
        """
from dataclasses import dataclass
from plugrl_env_client.envs.dummy_env import DummyConfig, DummyEnv
from plugrl_env_client.utils.registration import register_env, register_env_config

@register_env_config("arm-v1")
@dataclass
class Config(DummyConfig):
    state_dim: int = 8

@register_env("arm-v1")
class Arm(DummyEnv):
    def _observe(self, rows):
        observation, *rest = super()._observe(rows)
        observation.states["eef"] = observation.states.pop("robot_state")
        return observation, *rest
"""
    )
    with OpenPiServer(still) as server:
        flags = "--env.terminated-prob 0 --runner.max-episode-steps 11 --openpi.preset libero"
        shell.client(server.port, f"arm.py {flags}").wait()
    expected = {
        "observation/image": ("uint8", (224, 224, 3)),
        "observation/wrist_image": ("uint8", (112, 112, 3)),
        "observation/state": ("float32", (8,)),
        "prompt": "do something",
    }
    assert list(map(described, server.requests)) == [expected] * 3


@slow
def test_episodes_are_equal_in_every_layout_and_after_a_broken_connection(shell):
    layouts = [
        "--num-envs 1",
        "--num-envs 3 --num-procs 2",
        "--num-envs 5 --runner.groups 3 --no-reuse-feedback-obs",
        "--num-envs 4",
    ]
    calls = itertools.count()

    def break_once(request):
        if next(calls) == 6:
            raise ConnectionError
        return balance(request)

    with OpenPiServer(balance) as server:
        for name, layout in enumerate(layouts):
            server.policy = break_once if name == 3 else balance
            flags = f"{layout} --total-episodes 8 --runner.seed 3 --exp-name {name}"
            shell.client(server.port, f"{CARTPOLE} {flags}").wait()
    first, *others = (shell.episodes(str(name), *OUTCOME) for name in range(4))
    assert others == [first] * 3 and len(first) == 8 and len({row[-1] for row in first}) > 2
    assert [shell.json(f"{name}/summary.json")["errors"] for name in "03"] == [0, 4]


@slow
def test_resuming_takes_the_same_server_and_keys(shell):
    with OpenPiServer(balance, {"checkpoint": "a"}) as server:
        command = f"{CARTPOLE} --exp-name a {INLINE}"
        shell.client(server.port, command).wait()
        command += " --resume --num-episodes 2"
        other_keys = shell.client(server.port, f"{command} --openpi.keys obs=states.obs")
        assert "Cannot resume: --openpi.keys" in other_keys.error()
        server.metadata = {"checkpoint": "b"}
        assert "another policy" in shell.client(server.port, command).error()
        server.metadata = {"checkpoint": "a"}
        shell.client(server.port, command).wait()
    assert shell.episodes("a", "episode") == [(0,), (1,)]


@slow
def test_a_server_that_answers_no_pings_past_every_timeout_costs_no_episode(shell):
    calls = itertools.count()

    def ponder(request):
        time.sleep(3.5 * (next(calls) == 8))
        return still(request)

    with OpenPiServer(ponder) as server:
        flags = "--num-envs 2 --runner.max-episode-steps 100 --exp-name a"
        flags += " --peer-timeout 2 --runner.hang-timeout 2"
        client = shell.client(server.port, f"{ROBOT} {flags}").wait()
    assert len(server.requests) == 20 and "Lost" not in client.err, client.err
    assert shell.episodes("a", "length") == [(100,)] * 2


def test_no_request_goes_before_the_last_is_answered(shell):
    """It would stand before the pong that a blocked server is waiting for."""
    early = []

    def answer(connection):
        connection.send(pack({}))
        for _ in connection:
            with contextlib.suppress(TimeoutError):
                early.append(connection.recv(0.05))
                return
            connection.send(pack({"actions": np.zeros((7, 3))}))

    with stock_server(answer) as port:
        shell.client(port, f"probe-v1 --num-envs 4 --runner.groups 2 --exp-name a {INLINE}").wait()
    assert not early and len(shell.episodes("a")) == 4


@slow
def test_a_long_row_of_quick_replies_is_no_hang(shell):
    with OpenPiServer(lambda request: (time.sleep(0.02), np.zeros((7, 3)))[1]) as server:
        flags = "--num-envs 150 --runner.hang-timeout 1.5"
        client = shell.client(server.port, f"probe-v1 {flags}").wait()
    assert len(server.requests) == 150, client.err


@slow
@pytest.mark.parametrize(
    ("command", "actions", "message"),
    [
        (ROBOT, np.zeros((10, 32)), "sent actions of shape [10, 32], not ['horizon', 7]"),
        (ROBOT, np.zeros((0, 7)), "sent actions of shape [0, 7]"),
        (ROBOT, None, "has no array of actions"),
        (ROBOT, np.full((1, 7), np.nan), "not finite"),
        (CARTPOLE, np.array([[0.5]]), "sent fractions"),
        (CARTPOLE, np.array([2]), "the server sent 2"),
        (f"{ROBOT} --openpi.preset libero", None, "needs states.eef, but the env has images.base"),
        (f"{ROBOT} --openpi.keys a=images.base+text", None, "Only states can be joined"),
        (f"{ROBOT} --openpi.keys prompt", None, "takes KEY=SOURCE"),
    ],
)
def test_a_misfit_is_one_line_and_no_result(shell, command, actions, message):
    with OpenPiServer(lambda request: actions) as server:
        assert message in shell.client(server.port, f"{command} --exp-name a {INLINE}").error()
    assert not shell.has_rows("a/episodes.jsonl")


def test_the_servers_error_is_shown_and_not_tried_again(shell):
    with OpenPiServer(lambda request: request["observation/image"]) as server:
        client = shell.client(server.port, "probe-v1 --exp-name a").wait(1)
    assert "The server says" in client.err and "KeyError: 'observation/image'" in client.err
    assert len(server.requests) == 1 and not shell.has_rows("a/episodes.jsonl")


@slow
def test_the_flags_are_refused_where_they_would_do_nothing(shell, dummy_port):
    client = shell.client(dummy_port, f"probe-v1 --openpi.preset flat {INLINE}")
    assert "leave out the --openpi flags" in client.error()

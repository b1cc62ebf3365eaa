"""openpi's clients against our server."""

import contextlib
import json
import os
import subprocess
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openpi_peers import OpenPiClient
from support import PlainClient, until
from websockets.exceptions import ConnectionClosed

slow = pytest.mark.slow
PPO = "gaussian-policy ppo --algo.buffer-size 8 --algo.update-epochs 1 --algo.global-steps 16"
STATE = {"obs": np.full(4, 0.5)}
IMAGE = np.zeros((6, 5, 3), np.uint8)
WITNESS = """
import json, pathlib, time
import numpy as np

def note(**entry):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(entry), file=file)

class Witness:
    def __call__(self, observation, env_ids, episode_starts):
        shapes = {k: {n: x.shape for n, x in observation[k].items()} for k in ("images", "states")}
        text = observation["text"].tolist()
        note(**shapes, text=text, envs=env_ids.tolist(), starts=episode_starts.tolist())
        while "hold" in text and not pathlib.Path("go").exists():
            time.sleep(0.01)
        if "fail" in text:
            raise ValueError("a secret of the server")
        state = next(iter(observation["states"].values()))
        return np.repeat(2.0 * state.reshape(len(state), 1, -1)[..., :2], 3, axis=1)

    def forget(self, env_ids):
        note(forgotten=env_ids.tolist())
"""


def announce(count, size=2):
    space = {"shape": [size], "low": [-2] * size, "high": [2] * size}
    return {"announce": {"env": "arm", "action_space": space, "group_sizes": [count]}}


@pytest.fixture
def witness(shell):
    """A server that doubles the state, and the calls that its policy has seen."""
    (shell.folder / "witness.py").write_text(WITNESS)
    (file := shell.folder / "seen.jsonl").touch()
    server = shell.server("python-policy dummy --policy.target witness.py:Witness")

    def seen(key="envs"):
        return [x for x in map(json.loads, file.read_text().split("\n")[:-1]) if key in x]

    return server, seen


def test_keys_become_images_states_and_text_and_errors_are_text(witness):
    server, seen = witness
    libero = {"observation/image": IMAGE, "observation/wrist_image": IMAGE, "prompt": "lift"}
    libero |= {"observation/state": np.ones(8), "robot": "panda", "tags": ["a"], "extra": None}
    forms = [
        (libero, {"base": [1, 6, 5, 3], "wrist": [1, 6, 5, 3]}, {"eef": [1, 8]}, "lift"),
        ({"observation/joints": [1, 1], "prompt": "é".encode()}, {}, {"joints": [1, 2]}, "é"),
        (
            {"images": {"top": IMAGE}, "states": {"grid": IMAGE + 1}, "text": np.array(["go"])},
            {"top": [1, 6, 5, 3]},
            {"grid": [1, 6, 5, 3]},
            "go",
        ),
        ({"a": np.ones(2, ">f4"), "b": np.float32(1)}, {}, {"a": [1, 2], "b": [1, 1]}, ""),
    ]
    with OpenPiClient(server.port) as guest:
        for request, images, states, text in forms:
            guest.ask(request)
            reply, call = guest.receive(), seen()[-1]
            assert_array_equal(reply["actions"], np.full((3, 2), 2))
            assert reply["server_timing"]["infer_ms"] > 0
            assert (call["images"], call["states"], call["text"]) == (images, states, [text])
    (env,) = {tuple(call["envs"]) for call in seen()}
    assert [call["starts"] for call in seen()] == [[True], [False], [False], [False]]
    assert until(lambda: seen("forgotten")) == [{"forgotten": list(env)}]

    faults = {
        "obs is not an array": {"obs": [[1], [1, 2]]},
        "image 'top' must be uint8": STATE | {"images": {"top": IMAGE / 255}},
        "is not finite": {"obs": np.array([np.nan, 0])},
    }
    for message, request in faults.items():
        with OpenPiClient(server.port) as guest:
            assert message in guest.error(request)
    with OpenPiClient(server.port) as guest:
        assert "secret" not in guest.error(STATE | {"prompt": "fail"})
    server.expect("ValueError: a secret of the server")
    with OpenPiClient(server.port) as guest:
        guest.actions(STATE)
        rows = {"env_indices": np.array([0]), "step_ids": np.array([0])}
        data = {"images": {}, "states": {}, "text": ["task"]}
        assert "one protocol" in guest.error({"message_type": "infer", "data": data} | rows)


def test_guests_share_a_batch_with_envs_and_may_send_ahead(shell, witness):
    server, seen = witness
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(PlainClient(server.port))
        first, *guests = (stack.enter_context(OpenPiClient(server.port)) for _ in range(6))
        envs.infer([0, 1], **announce(2))
        envs.feedback([0, 1])
        first.ask(STATE | {"prompt": "hold"})
        until(lambda: len(seen()) == 2)
        envs.ask([0, 1], 0.25)
        for number, guest in enumerate(guests):
            for turn in range(3):
                guest.ask({"obs": np.array([number, turn, 0.0, 0.0])})
        assert all(client.socket.ping().wait(30) for client in (envs, *guests))
        (shell.folder / "go").touch()
        assert_array_equal(envs.receive()["data"]["action"], np.full((3, 2, 2), 0.5))
        for number, guest in enumerate(guests):
            answers = [guest.receive()["actions"][0].tolist() for _ in range(3)]
            assert answers == [[2 * number, 2 * turn] for turn in range(3)]
    assert len(set(seen()[2]["envs"])) == 7


@slow
def test_guests_change_nothing_in_a_training_run(shell):
    """One comes first with another shape, one stays silent, and one never reads."""

    def train(server, between):
        with PlainClient(server.port) as envs:
            assert "action_dim" not in envs.metadata
            for step in range(8):
                more = {} if step else announce(2)
                assert envs.infer([0, 1], value=step / 8, **more).shape == (1, 2, 2)
                between()
                envs.feedback([0, 1], reward=step)
            assert envs.closing() == (1001, "plugrl-server-stop")
        server.wait()

    servers = [shell.server(f"{PPO} --exp-name {name}") for name in "ab"]
    with contextlib.ExitStack() as stack:
        early, silent, deaf, busy = (
            stack.enter_context(OpenPiClient(servers[1].port)) for _ in range(4)
        )
        for guest in early, silent:
            assert guest.actions({"other": np.zeros(9), "cam": IMAGE}).shape == (1, 6)

        def visit():
            deaf.ask(STATE)
            assert busy.actions({"observation/state": np.full(4, 1e6)}).shape == (1, 2)
            if early.socket.close_code is None:
                assert "takes state 'obs' of 4 numbers" in early.error({"other": np.zeros(9)})

        train(servers[0], lambda: None)
        train(servers[1], visit)
    for file in "model.safetensors", "learner.safetensors":
        alone, visited = (shell.path(f"{x}/checkpoints/16/{file}").read_bytes() for x in "ab")
        assert alone == visited
    assert [row["env_steps"] for row in shell.rows("b/metrics.jsonl")] == [8, 16]

    flags = "--policy.deterministic --algo.policy-checkpoint-path runs/b"
    port = shell.server(f"gaussian-policy eval {flags}").port
    with OpenPiClient(port) as guest, PlainClient(port) as envs:
        assert guest.metadata["data"]["action_dim"] == 2
        assert_allclose(guest.actions(STATE), envs.infer([0])[:, 0], rtol=1e-5)


SHORT = "--algo.global-steps 600"
KINDS = [
    (f"categorical-policy ppo {SHORT} --algo.buffer-size 128", "CartPole-v1", 4, (1,)),
    (f"sac-policy sac {SHORT} --policy.hidden-dims 8", "Pendulum-v1", 3, (1, 1)),
    (f"gaussian-policy ars {SHORT} --algo.population-size 4", "Pendulum-v1", 3, (1, 1)),
    ("fpo-policy eval --policy.action-horizon 4", "Pendulum-v1", 3, (4, 1)),
    ("dppo-policy eval --policy.action-horizon 4", "Pendulum-v1", 3, (4, 1)),
    ("dummy-policy dummy", "Pendulum-v1", 3, (4, 1)),
]


@slow
@pytest.mark.parametrize(("pair", "task", "size", "shape"), KINDS)
def test_every_kind_of_policy_answers_a_guest_that_never_lets_up(shell, pair, task, size, shape):
    server, answers = shell.server(pair), []

    def pester():
        with contextlib.suppress(ConnectionClosed):
            while True:
                answers.append(guest.actions({"obs": np.zeros(size, np.float32)}))

    with OpenPiClient(server.port) as guest:
        flags = "--num-envs 4 --runner.start-method inline --runner.max-episode-steps 50"
        client = shell.client(server.port, f"gym-v1 --env.name {task} {flags}")
        server.expect("joined")
        (thread := threading.Thread(target=pester)).start()
        client.wait()
        until(lambda: answers)
    thread.join()
    assert {x.shape for x in answers} == {shape} and np.abs(answers).max() <= 10
    if SHORT in pair:
        assert "Trained for" in server.wait().out
    assert "Traceback" not in server.err


REAL_CLIENT = """
import sys
import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

port = int(sys.argv[1])
policy = WebsocketClientPolicy("127.0.0.1", port, api_key="key")
assert policy.get_server_metadata()["data"]["policy"] == "gaussian-policy"
image = np.full((224, 224, 3), 7, np.uint8)
request = {"observation/image": image, "observation/wrist_image": image, "prompt": "lift"}
request["observation/state"] = np.linspace(0, 1, 8)
reply = policy.infer(request)
assert reply["actions"].shape == (5, 7) and reply["server_timing"]["infer_ms"] > 0
broker = ActionChunkBroker(policy, 5)
steps = [broker.infer(request)["actions"] for _ in range(10)]
assert np.array_equal(steps, np.tile(reply["actions"], (2, 1))) and np.any(steps)
flat = {"base": image, "wrist": image, "eef": request["observation/state"]}
assert np.array_equal(policy.infer(flat)["actions"], reply["actions"])
try:
    policy.infer({"obs": np.zeros(3)})
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif("OPENPI_PYTHON" not in os.environ, reason="needs a Python with openpi-client")
def test_the_real_openpi_client(shell):
    flags = "--policy.action-dim 7 --policy.action-horizon 5 --policy.deterministic"
    port = shell.server(f"gaussian-policy eval {flags}", PLUGRL_API_KEY="key").port
    command = [os.environ["OPENPI_PYTHON"], "-c", REAL_CLIENT, str(port)]
    direct = os.environ | {"no_proxy": "*"}
    done = subprocess.run(command, env=direct, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert "The policy does not fit the env: it takes state 'eef' of 8 numbers" in done.stdout


@slow
def test_a_guest_owes_no_feedback_and_takes_no_episodes(shell):
    port = shell.server("dummy-policy dummy --feedback-wait-timeout 0.3").port
    with OpenPiClient(port) as guest, PlainClient(port) as envs:
        guest.actions(STATE)
        envs.infer([0])
        assert envs.closing() == (1001, "Feedback timeout")
        assert guest.actions(STATE).shape == (4, 7)

    server = shell.server("dummy-policy eval --algo.num-episodes 1 --hoard-timeout 0.2")
    with OpenPiClient(server.port) as guest, PlainClient(server.port) as envs:
        envs.infer([0])
        for _ in range(20):
            guest.actions(STATE)
            time.sleep(0.04)
        envs.feedback([0], ended=[0])
        assert envs.closing() == (1001, "plugrl-server-stop")

"""The server, as its clients meet it."""

import contextlib
import http.client
import struct

import numpy as np
import pytest
from support import PlainClient, relay, until
from tensorboardX.proto.event_pb2 import Event
from websockets.exceptions import InvalidStatus

from plugrl_protocol.seeds import EpisodeSeeds

RESYNC = 1001, "plugrl-server-resync"
PPO = "gaussian-policy ppo --algo.buffer-size 8 --algo.update-epochs 1 --exp-name s"


def test_a_bad_client_is_closed_and_the_others_go_on_learning(shell):
    server = shell.server(f"{PPO} --algo.global-steps 16")
    with PlainClient(server.port) as good, PlainClient(server.port) as silent:
        assert good.infer([0, 1]).shape == (1, 2, 6)
        silent.infer([0])
        for garbage in (b"\xc1", "text", b"\x80"):
            with PlainClient(server.port) as bad:
                bad.socket.send(garbage)
                assert bad.closing() == RESYNC
        for size, value, problem in (4, np.nan, "finite"), (4, 1e300, "finite"), (5, 0, "of 5"):
            with PlainClient(server.port, size) as bad:
                bad.ask([0], value)
                assert problem in bad.socket.recv(10) and bad.closing()[0] == 1008
        with PlainClient(server.port) as bad:
            bad.infer([0])
            bad.feedback([0], reward=np.inf)
            assert "reward is not finite" in bad.socket.recv(10)
        for step in range(1, 8):
            good.feedback([0, 1], ended=[0] if step == 3 else [], reward=0.5)
            good.infer([0, 1])
        good.feedback([0, 1])
        assert good.closing() == silent.closing() == (1001, "plugrl-server-stop")
    server.wait()
    first, second = shell.rows("s/metrics.jsonl")
    assert (first["step"], first["rollout/reward"], first["rollout/length"]) == (8, 1.5, 3)
    assert first["rollout/success"] is second["rollout/reward"] is None
    assert np.isfinite(second["losses/value_loss"]) and shell.path("s/checkpoints/16").is_dir()

    data, scalars = next(shell.path("s/tensorboard").iterdir()).read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert scalars[8, "rollout/reward"] == 1.5 and (16, "losses/entropy") in scalars


def test_requests_of_several_clients_share_a_batch(shell):
    port = shell.server("dummy-policy dummy --algo.fake-inference-duration-sec 1").port
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(PlainClient(port)) for _ in range(40)]
        for count, client in enumerate(clients, 1):
            client.ask(list(range(count)))
        # One at a time, the last answer would take 40 s.
        shapes = [len(client.socket.recv(10)) for client in reversed(clients)]
    assert shapes == sorted(shapes, reverse=True) and len(set(shapes)) == 40


def test_a_wanted_batch_size_stalls_nobody_and_a_timeout_ends_silence(shell):
    port = shell.server(
        "dummy-policy dummy --mini-infer-batch-size 99 --feedback-wait-timeout 1"
    ).port
    with PlainClient(port) as silent, PlainClient(port) as other:
        silent.infer([0])
        assert other.infer([0]).shape == (4, 1, 7)
        assert silent.closing() == (1001, "Feedback timeout")


def test_a_long_update_drops_nobody(shell):
    port = shell.server(
        "dummy-policy dummy --algo.fake-learn-freq 1 --algo.fake-learn-duration-sec 3"
    ).port
    with PlainClient(port, ping_interval=0.2, ping_timeout=1.5) as client:
        client.infer([0])
        client.feedback([0])
        client.ask([0])
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as web:
            web.request("GET", "/healthz")
            assert web.getresponse().status == 200
        assert client.receive()["message_type"] == "action"


def test_who_may_connect(shell):
    server = shell.server("dummy-policy dummy --exp-name s", PLUGRL_API_KEY="hunter2")
    assert "refused the API key" in shell.client(server.port, "probe-v1").error()
    shell.client(server.port, "probe-v1", PLUGRL_API_KEY="hunter2").wait()
    files = [path for path in shell.folder.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_a_web_page_may_not_connect_but_a_library_that_names_the_server_may(dummy_port):
    for origin in (
        "http://page.example",
        f"http://page.example:{dummy_port}",
        "http://localhost:1",
        "null",
    ):
        with pytest.raises(InvalidStatus, match="403"):
            PlainClient(dummy_port, origin=origin)
    with PlainClient(dummy_port, origin=f"http://127.0.0.1:{dummy_port}") as client:
        assert client.infer([0]).shape == (4, 1, 7)


def test_an_episode_that_is_assigned_again_is_recorded_once(shell):
    for count, flag in (4, ""), (6, "--resume"):
        port = shell.server(
            f"dummy-policy eval --algo.num-episodes {count} --algo.assign-episodes"
        ).port
        shell.client(port, f"luck-v1 --exp-name a {flag}").wait()
    assert shell.episodes("a", "episode") == [(i,) for i in range(6)]
    assert shell.json("a/summary.json")["episodes"] == 6


@pytest.mark.parametrize("envs", [1, 7, 64])
def test_eval_counts_the_first_episodes_that_start(shell, envs):
    server = shell.server("dummy-policy eval --algo.num-episodes 6 --exp-name s")
    shell.client(
        server.port, f"luck-v1 --num-envs {envs} --num-episodes 999 --runner.seed 1"
    ).wait()
    server.wait()
    wins, row = EpisodeSeeds(1)(np.arange(6)) % 2 == 0, shell.rows("s/metrics.jsonl")[-1]
    assert 0 < wins.mean() < 1 and row["rollout/episodes"] == 6
    assert row["rollout/reward"] == row["rollout/success"] == wins.mean()
    assert row["rollout/length"] == np.where(wins, 5, 100).mean()


@pytest.mark.parametrize(
    "env", ["luck-v1", pytest.param("classic-v1 --runner.groups 2", marks=pytest.mark.slow)]
)
def test_assigned_episodes_are_each_played_once_by_whoever_is_there(shell, env):
    policy = "categorical-policy eval --seed 3 --policy.action-horizon 2"
    shell.client(
        shell.server(policy).port, f"{env} --num-episodes 30 --runner.seed 3 --exp-name own"
    ).wait()
    server = shell.server(f"{policy} --algo.num-episodes 30 --algo.assign-episodes --exp-name s")
    assert "assigns the episodes" in shell.client(server.port, f"{env} --num-episodes 1").error()
    with relay(server.port, cut_after=(3,)) as port:
        shell.client(port, f"{env} --num-envs 4 --num-procs 2 --exp-name given").wait()
    server.wait()
    keys = "episode", "return", "length"
    assert shell.episodes("given", *keys) == shell.episodes("own", *keys)
    assert shell.json("given/summary.json")["seed"] == 3
    mean = shell.json("own/summary.json")["mean_return"]
    assert shell.rows("s/metrics.jsonl")[-1]["rollout/reward"] == pytest.approx(mean)


@pytest.mark.slow
def test_clients_come_and_go_and_outlast_a_restart(shell):
    args = "categorical-policy ppo --algo.batch-size 512 --algo.global-steps 100000000 --exp-name s"
    server = shell.server(args)
    shell.client(server.port, "classic-v1 --num-envs 4 --num-episodes 20").wait()
    staying = shell.client(server.port, "classic-v1 --num-envs 16 --exp-name c")
    until(lambda: shell.has_rows("s/metrics.jsonl"))
    server.stop()
    step = shell.rows("s/metrics.jsonl")[-1]["step"]
    assert shell.path(f"s/checkpoints/{step}/model.safetensors").exists()

    args = args.replace("100000000", str(step + 60_000))
    shell.server(f"{args} --resume", server.port).wait()
    assert "another run" not in staying.wait().err
    rows = shell.rows("s/metrics.jsonl")
    assert [row["update"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[-1]["step"] == step + 60_000

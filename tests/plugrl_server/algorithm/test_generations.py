"""Evolution through the real commands."""

import os
import signal

import numpy as np
import pytest
from support import PLUGINS, PlainClient, until

pytestmark = pytest.mark.slow

AIM = f"{PLUGINS / 'aim_env.py'}:aim-v1"
SMALL = "--policy.hidden-dims 8 --algo.population-size 24"
CHUNKS = "--policy.action-horizon 2"
# The policy, its flags, and the steps in which it must learn.
CASES = {
    "openes": ("gaussian-policy", f"{SMALL} --algo.learning-rate 0.03", 6000),
    "ars": ("gaussian-policy", f"{CHUNKS} --algo.episodes-per-member 3", 4000),
    "cma-es": ("gaussian-policy", f"{SMALL} --algo.episodes-per-member 2", 9000),
    "erl": (
        "sac-policy",
        f"{SMALL} {CHUNKS} --algo.buffer-size 1000 --algo.batch-size 32 --algo.update-ratio 1 "
        "--algo.init-temperature 0.001 --algo.gamma 0.5",
        3000,
    ),
}


def arrays(shell, name):
    step = max(shell.path(f"{name}/checkpoints").glob("[0-9]*"), key=lambda path: int(path.name))
    return step.name, {file.name: file.read_bytes() for file in step.glob("*.safetensors")}


@pytest.mark.parametrize("algorithm", CASES)
def test_it_learns_the_same_on_any_slots_and_through_a_kill_and_a_resume(shell, algorithm):
    policy, flags, steps = CASES[algorithm]

    def length(steps):
        return f"{flags} --algo.global-steps {steps} --seed 5"

    unbroken = shell.start(
        f"plugrl train {AIM} {algorithm} {length(steps)} --num-envs 64 --exp-name a"
    )
    server = shell.server(f"{policy} {algorithm} {length(steps // 3)} --exp-name b")
    doomed = shell.client(server.port, f"{AIM} --num-envs 5 --env.freeze-at 24 --exp-name doomed")
    until((shell.folder / "frozen").exists)
    rescuer = shell.client(server.port, f"{AIM} --num-envs 3 --exp-name rescuer")
    server.expect("Client 1 joined")
    os.killpg(doomed.popen.pid, signal.SIGKILL)
    server.wait(), rescuer.wait()
    rows = shell.rows("b/metrics.jsonl")
    counted = sum(row["rollout/episodes"] * row["rollout/length"] for row in rows)
    assert 0 < rows[-1]["env_steps"] - round(counted) < 5 * 8  # Parts of five episodes.

    server = shell.server(f"{policy} {algorithm} {length(steps)} --exp-name b --resume")
    client = shell.client(server.port, f"{AIM} --num-envs 9 --num-procs 2 --exp-name last")
    unbroken.wait()
    scoring = shell.start("plugrl eval runs/a --exp-name scores")
    server.wait(), client.wait(), scoring.wait()
    assert arrays(shell, "a") == arrays(shell, "b")
    assert ("replay.safetensors" in arrays(shell, "a")[1]) == (algorithm == "erl")
    summary = shell.json("scores/summary.json")
    assert summary["mean_return"] > -0.03 and summary["action_selection"] == "deterministic"


def test_clients_that_do_not_play_what_they_are_given_neither_stall_nor_change_a_run(shell):
    flags = "--algo.population-size 16 --algo.global-steps 30000"
    alone = shell.start(f"plugrl train classic-v1 ars {flags} --runner.groups 2 --exp-name a")
    server = shell.server(f"categorical-policy ars {flags} --hoard-timeout 0.5 --exp-name b")
    counted = shell.client(server.port, "classic-v1 --num-episodes 3")
    with PlainClient(server.port) as plain:
        plain.ask([0])
        assert "a client that supports assign-episodes" in plain.socket.recv(10)
    assert "without a count" in counted.error()

    space, none = {"shape": [], "low": [0], "high": [1], "discrete": True}, np.zeros(0, int)
    announce = {"env": "hoarder", "action_space": space, "group_sizes": [16, 1]}
    with PlainClient(server.port) as hoarder:
        # One group takes the whole generation and never starts on it, while the other rests.
        hoarder.ask(none, idle=np.arange(16), announce=announce)
        assert len(hoarder.receive()["assign"]["episode_ids"]) == 16
        hoarder.ask(none, idle=np.array([16]), group=1)
        client = shell.client(server.port, "classic-v1 --num-envs 40 --exp-name c")
        assert hoarder.closing() == (1001, "Feedback timeout")
    server.wait(), client.wait(), alone.wait()
    assert arrays(shell, "a") == arrays(shell, "b")


def test_envs_that_share_a_world_are_refused(shell):
    pytest.importorskip("numba")
    assert "do not interact" in shell.start("plugrl train boids-v1 ars").error()
    port = shell.server("gaussian-policy ars").port
    assert "cannot score them apart" in shell.client(port, "boids-v1").error()

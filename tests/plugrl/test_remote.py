"""`RemoteVectorEnv`, over real clients."""

import concurrent.futures
import gc
import json
import os
import re
import signal
import socket
import subprocess
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers
from support import PLUGINS, PlainClient, until

from plugrl import RemoteVectorEnv
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.seeds import EpisodeSeeds

INLINE = "--runner.start-method inline"
MODES = ["NextStep", "SameStep"]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def running_in(folder):
    """The other processes that work in this folder."""
    found = subprocess.run(
        ["find", "/proc", "-maxdepth", "2", "-name", "cwd", "-lname", folder],
        capture_output=True,
        text=True,
        cwd="/",
    )
    return {int(path.split("/")[2]) for path in found.stdout.split()} - {os.getpid()}


def check_probe(envs, lifetimes, steps=25):
    """Every value of every step from a reset on, against the probe's known trajectory."""
    rests = envs.metadata["autoreset_mode"].value == "NextStep"
    envs.action_space.seed(0)
    seen, _ = envs.reset()
    t, ended = np.zeros(len(lifetimes)), np.zeros(len(lifetimes), bool)
    assert not seen["t"].any() and not seen["a"].any()
    for _ in range(steps):
        actions = envs.action_space.sample()
        seen, rewards, terminated, truncated, info = envs.step(actions)
        resting = ended & rests
        t = np.where(resting, 0, t + 1)
        ended = t == lifetimes
        if not rests and ended.any():
            assert (info["_final_obs"] == ended).all()
            for row in ended.nonzero()[0]:
                assert info["final_obs"][row]["t"] == t[row]
                assert (info["final_obs"][row]["a"] == actions[row]).all()
            t[ended] = 0
        else:
            assert not info
        assert seen in envs.observation_space
        assert (seen["t"][:, 0] == t).all() and (seen["a"] == actions * (t > 0)[:, None]).all()
        assert (rewards == ~resting).all() and (terminated == ended).all() and not truncated.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("client", "lifetimes"),
    [
        (f"probe-v1 --runner.groups 2 {INLINE}", [3, 5, 7, 3, 5]),
        pytest.param("probe-v1 --num-procs 2 --no-reuse-feedback-obs", [3, 5, 7, 3, 5], marks=slow),
        pytest.param(f"probe-v1 --num-envs 6 --runner.groups 3 {INLINE}", [3], marks=slow),
        pytest.param(f"whole-v1 --num-envs 5 {INLINE}", [3, 5, 7, 3], marks=slow),
    ],
)
def test_transitions_are_exact(mode, client, lifetimes, tmp_path, capfd):
    with RemoteVectorEnv(len(lifetimes), f"{client} --exp-name x", autoreset_mode=mode) as envs:
        assert envs.single_action_space == gym.spaces.Box(-1, 1, (3,))
        assert running_in(tmp_path)
        check_probe(envs, lifetimes)
        check_probe(envs, lifetimes)
    until(lambda: not running_in(tmp_path))
    assert capfd.readouterr() == ("", "")
    rows = [json.loads(x) for x in (tmp_path / "runs/x/episodes.jsonl").read_text().splitlines()]
    expected = 2 * sum((25 + (mode == "NextStep")) // (x + (mode == "NextStep")) for x in lifetimes)
    assert len({row["episode"] for row in rows}) == len(rows) == expected
    assert all(row["length"] == lifetimes[row["episode"] % len(lifetimes)] for row in rows)


def trajectory(envs, seed, steps=40):
    envs.action_space.seed(0)
    parts = [envs.reset(seed=seed)[0]]
    for _ in range(steps):
        parts += envs.step(envs.action_space.sample())[:4]
    return np.concatenate([np.ravel(x) for x in parts])


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_seed_repeats_however_the_envs_are_spread(mode):
    client = "gym-v1 --env.name CartPole-v1"
    with RemoteVectorEnv(4, f"{client} {INLINE}", autoreset_mode=mode) as envs:
        first = trajectory(envs, 7)
        for seed in (None, 8):
            assert not np.array_equal(trajectory(envs, seed), first)
        assert np.array_equal(trajectory(envs, 7), first)
    with RemoteVectorEnv(4, f"{client} --num-procs 2", autoreset_mode=mode) as envs:
        assert np.array_equal(trajectory(envs, 7), first)


def test_it_matches_gymnasiums_own_under_its_wrappers():
    class Seeded(gym.Wrapper):
        """Starts each episode as that row of the remote env does."""

        def __init__(self, row):
            super().__init__(gym.make("CartPole-v1", max_episode_steps=15))
            self.seeds = iter(EpisodeSeeds(3)(np.arange(row, 300, 3)).tolist())

        def reset(self, **_):
            return self.env.reset(seed=next(self.seeds))

    def play(envs):
        envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
        envs = wrappers.NormalizeReward(wrappers.FlattenObservation(envs))
        return trajectory(envs, 3, 100), envs.env.env.env.return_queue

    client = f"gym-v1 --env.name CartPole-v1 --runner.max-episode-steps 15 {INLINE}"
    with RemoteVectorEnv(3, client) as envs:
        ours, returns = play(envs)
        for actions in ([0, 1, 2], [0, 1, 0.5], [0, 1, np.nan]):
            with pytest.raises(PlugRLError, match=r"not in Discrete\(2\)"):
                envs.step(actions)
    theirs = play(gym.vector.SyncVectorEnv([lambda row=row: Seeded(row) for row in range(3)]))
    assert np.array_equal(ours, theirs[0])
    assert returns == theirs[1] and min(returns) < max(returns) == 15


@slow
@pytest.mark.parametrize("mode", MODES)
def test_images_successes_and_recordings(mode, tmp_path):
    client = f"screen-v1 --exp-name x --recorder.record-trajectory {INLINE}"
    with RemoteVectorEnv(2, client, keys="camera", autoreset_mode=mode) as envs:
        assert envs.single_observation_space == gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
        envs.reset()
        steps = [envs.step(np.ones((2, 2))) for _ in range(6)]
    frames, infos = [x[0] for x in steps], [x[4] for x in steps]
    if mode == "SameStep":
        assert not frames[4][0].any()
        frames[4][0], frames[5][1] = infos[4]["final_obs"][0], infos[5]["final_obs"][1]
        infos = [x.get("final_info") for x in infos]
    assert all((frames[t] == 20 * (t + 1)).all() for t in range(5)) and (frames[5][1] == 120).all()
    assert infos[4]["is_success"].tolist() == [True, False]
    assert infos[5]["_is_success"][1] and not infos[5]["is_success"][1]
    assert len(list(tmp_path.glob("runs/x/rollout/*/sampled/ep_*"))) == 2


@slow
@pytest.mark.parametrize("mode", MODES)
def test_it_outlives_a_client_that_leaves_and_returns(mode, shell):
    port, args = free_port(), f"probe-v1 --num-envs 2 {INLINE}"
    clients, actions = [shell.client(port, args) for _ in range(2)], np.ones((4, 3))
    with RemoteVectorEnv(4, port=port, autoreset_mode=mode) as envs:
        envs.reset()
        envs.step(actions)
        clients[0].popen.kill()
        clients[0].popen.wait()
        clients[0] = shell.client(port, args)
        seen, rewards, terminated, lost, info = envs.step(actions)
        assert lost.sum() == 2 and not terminated.any() and (rewards == ~lost).all()
        assert (info.get("final_info", info)["lost"] == lost).all()
        if mode == "SameStep":
            assert [x["t"].item() for x in info["final_obs"][lost]] == [1, 1]
        else:
            assert (seen["t"][lost] == 1).all()
            seen, rewards, _, truncated, _ = envs.step(actions)
            assert (rewards == ~lost).all() and not truncated.any()
        assert not seen["t"][lost].any() and (seen["t"][~lost] == 2 + (mode == "NextStep")).all()
        assert (envs.step(actions)[0]["t"][lost] == 1).all()
        check_probe(envs, [3, 5, 3, 5])
    for client in clients:
        client.wait()


@slow
def test_a_worker_that_dies_is_replaced(tmp_path):
    with RemoteVectorEnv(2, "probe-v1 --num-procs 2", autoreset_mode="SameStep") as envs:
        envs.reset()
        listing = subprocess.check_output(
            ["ps", "-ww", "-o", "pid=,args=", *map(str, running_in(tmp_path))]
        )
        os.kill(int(re.search(rb"(\d+) .*spawn_main", listing)[1]), signal.SIGKILL)
        assert sum(envs.step(np.zeros((2, 3)))[3].sum() for _ in range(3)) == 1
        check_probe(envs, [3, 3])


@slow
def test_misfits_are_turned_away_and_a_silent_client_is_named(shell):
    port, actions = free_port(), np.zeros((1, 7))
    client = shell.client(port, f"dummy-v1 {INLINE}")
    client.expect("Waiting for a server")
    with RemoteVectorEnv(1, port=port, keys=["robot_state", "wrist"], timeout=4) as envs:
        assert list(envs.reset()[0]) == ["robot_state", "wrist"]

        def visit():
            for args, why in {
                "dummy-v1 --env.action-dim 2": "gives continuous actions of shape (7,)",
                "dummy-v1 --env.state-dim 4": "'robot_state' as float32 of shape (10,), not",
                "probe-v1 --env.action-dim 7": "but the env has ['t', 'a']",
                "dummy-v1 --num-episodes 3": "The server chooses the episodes",
            }.items():
                assert why in shell.client(port, f"{args} {INLINE}").error()
            with PlainClient(port) as plain:
                plain.ask([0])
                assert "steer-episodes" in plain.socket.recv()

        with concurrent.futures.ThreadPoolExecutor() as pool:
            visits = pool.submit(visit)
            while not visits.done():
                assert not envs.step(actions)[3].any()
                time.sleep(0.01)
            visits.result()
        before = envs.reset(seed=1)[0]
        client.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(PlugRLError, match="has not answered after the timeout of 4 s"):
            envs.step(actions)
        with pytest.raises(PlugRLError, match="Call reset first"):
            envs.step(actions)
        client.popen.send_signal(signal.SIGCONT)
        assert (envs.reset(seed=1)[0]["wrist"] == before["wrist"]).all()


def test_bad_calls_leave_the_env_usable(tmp_path):
    envs, actions = RemoteVectorEnv(2, f"probe-v1 {INLINE}"), np.zeros((2, 3))
    with pytest.raises(PlugRLError, match="Call reset first"):
        envs.step(actions)
    for arguments in ({"seed": -1}, {"seed": [1, 2]}, {"options": {"reset_mask": [True, False]}}):
        with pytest.raises(PlugRLError, match="one seed from 0 up, and no options"):
            envs.reset(**arguments)
    envs.reset()
    for bad in (actions[0], actions.astype(str), None, actions + np.nan, actions + 1e300):
        with pytest.raises(PlugRLError, match=r"numbers of shape \(2, 3\)|not finite"):
            envs.step(bad)
    assert (envs.step(actions.tolist())[0]["t"] == 1).all()
    envs.close()
    envs.close()
    assert not running_in(tmp_path)
    with pytest.raises(PlugRLError, match="is closed"):
        envs.reset()


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"num_envs": 0}, "from 1 up, not 0"),
        ({"autoreset_mode": gym.vector.AutoresetMode.DISABLED}, "NextStep or SameStep"),
        ({"timeout": 0}, "timeout must be positive"),
        ({"client": "probe-v1 'a"}, "No closing quotation"),
        ({"port": 0, "timeout": 0.1}, "2 of 2 envs have no client at 127.0.0.1:"),
        ({"client": "prob-v1"}, "ended: .*probe-v1"),
        pytest.param({"client": "probe-v1 --wrong"}, "ended: .*--wrong", marks=slow),
        pytest.param({"client": "probe-v1 --num-envs 1"}, "too few for 2 envs", marks=slow),
        pytest.param({"client": "probe-v1", "keys": "x"}, r"needs \['x'\], but", marks=slow),
        pytest.param({"client": f"whole-v1 --env.fault nan {INLINE}"}, "finite", marks=slow),
    ],
)
def test_a_bad_start_says_why_and_leaves_nothing(arguments, why, tmp_path, capfd):
    with (
        pytest.raises(PlugRLError, match=why),
        RemoteVectorEnv(**{"num_envs": 2} | arguments) as envs,
    ):
        envs.reset()
        for _ in range(2):
            envs.step(np.zeros((2, 3)))
    until(lambda: not running_in(tmp_path))
    assert capfd.readouterr() == ("", "")


@slow
def test_a_dropped_env_ends_its_client(tmp_path):
    RemoteVectorEnv(1, f"probe-v1 {INLINE}").reset()
    gc.collect()
    assert not running_in(tmp_path)


@pytest.mark.parametrize(
    ("ending", "code"), [("", 0), pytest.param("os.kill(os.getpid(), 9)", -9, marks=slow)]
)
def test_a_plain_script_imports_no_jax_and_leaves_no_process(ending, code, shell):
    (shell.folder / "script.py").write_text(
        "import os, sys, plugrl\n"
        "envs = plugrl.RemoteVectorEnv(2, 'probe-v1')\n"
        "envs.reset()\n"
        "envs.step(envs.action_space.sample())\n"
        f"assert not {{'jax', 'torch'}} & set(sys.modules)\n{ending}"
    )
    script = shell.start("python script.py").wait(code)
    until(lambda: not running_in(shell.folder))
    assert script.out + script.err == ""

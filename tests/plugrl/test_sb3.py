"""The real Stable-Baselines3 over remote envs."""

import contextlib

import numpy as np
import pytest
from support import PLUGINS

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize  # noqa: E402

from plugrl.sb3 import RemoteVecEnv  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))
    pytest.importorskip("torch").set_num_threads(1)
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(RemoteVecEnv(*args)))


def test_endings_follow_its_convention(remote):
    envs = remote(3, "probe-v1 --runner.max-episode-steps 5")
    envs.reset()
    actions = np.full((3, 3), 0.5, np.float32)
    steps = [envs.step(actions) for _ in range(5)]
    assert [x[2].nonzero()[0].tolist() for x in steps] == [[], [], [0], [], [1, 2]]
    seen, rewards, _, infos = steps[-1]
    assert seen["t"][:, 0].tolist() == [2, 0, 0] and rewards.tolist() == [1, 1, 1]
    # Row 1 terminates on the limit's own step, and so must not be bootstrapped.
    assert [x.get("TimeLimit.truncated") for x in infos] == [None, False, True]
    for info in infos[1:]:
        assert info["terminal_observation"]["t"] == 5
        assert (info["terminal_observation"]["a"] == 0.5).all()
        assert (info["episode"]["r"], info["episode"]["l"]) == (5, 5)
    assert not envs.has_attr("action_masks")
    with pytest.raises(NotImplementedError):
        envs.env_method("render")


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_its_wrappers_and_an_off_policy_learner_work(remote):
    monitor = VecMonitor(remote(3, "probe-v1"), "monitor")
    envs = VecNormalize(VecFrameStack(monitor, 2))
    model = sb3.SAC("MultiInputPolicy", envs, buffer_size=200, learning_starts=60, seed=0).learn(90)
    assert {(x["r"], x["l"]) for x in model.ep_info_buffer} == {(3, 3), (5, 5), (7, 7)}
    assert model.replay_buffer.dones.sum() == monitor.episode_count == 10 + 6 + 4


def test_ppo_learns_cartpole_and_repeats(remote):
    envs = remote(16, "classic-v1 --env.name CartPole-v1")

    def train(steps):
        settings = {"n_steps": 64, "batch_size": 256, "learning_rate": 1e-3, "gamma": 0.98}
        return sb3.PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(steps)

    first, second = (train(2048).policy.parameters_to_vector() for _ in range(2))
    assert np.array_equal(first, second)
    train(60_000).save("model")
    assert evaluate_policy(sb3.PPO.load("model", device="cpu"), envs, 32)[0] >= 475


def test_ppo_learns_from_images(remote):
    envs = remote(16, "corner-v1")
    model = sb3.PPO("CnnPolicy", envs, n_steps=8, n_epochs=2, seed=0, device="cpu").learn(1024)
    assert evaluate_policy(model, model.get_env(), 64)[0] > 0.9
    assert len(model.ep_success_buffer) == 100

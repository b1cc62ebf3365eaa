from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from plugrl_env_client.envs.mujoco.d4rl_env import NAMES, D4RLConfig
from plugrl_protocol.errors import PlugRLError

mujoco = pytest.importorskip("mujoco")

ROBOTS = ["hopper", "halfcheetah", "walker2d", "ant"]
MAIN_NAMES = [f"{robot}-medium-v2" for robot in ROBOTS]
every_robot = pytest.mark.parametrize("name", MAIN_NAMES)


def make(name, num_envs=1, **settings):
    return gym.make_vec("d4rl-v1", num_envs, config=D4RLConfig(name=name, **settings))


def recorded(name):
    """100 successive steps of the robot's -v2 task in gym 0.23.1 on MuJoCo 2.1.0."""
    with np.load(Path(__file__).with_name("d4rl_v2_transitions.npz")) as file:
        keys = "qpos", "qvel", "action", "obs", "reward", "terminated"
        qpos, qvel, *rest = (file[f"{name.split('-')[0]}/{key}"] for key in keys)
    return np.hstack([qpos, qvel]), *rest


def step_from(env, poses, actions):
    env.reset(options={"initial_state": poses})
    return env.step(actions)


def assert_replays(name):
    poses, actions, observations, rewards, terminated = recorded(name)
    env = make(name, len(poses))
    result = step_from(env, poses, actions)
    np.testing.assert_allclose(result[0].states["obs"], observations, 0, 1e-8, strict=True)
    np.testing.assert_array_equal(result[2], terminated)
    assert not result[3].any()
    assert (result[0].text, result[0].images) == (name, {})
    # Ant's speed counts from where MuJoCo last put its torso, partway through the step before,
    # which no pose tells. So a reward inside one of its episodes needs that step to be run too.
    follows = np.roll(~terminated, 1) & (np.arange(len(poses)) > 0) & name.startswith("ant")
    later = np.roll(env.step(np.roll(actions, -1, 0))[1], 1)
    np.testing.assert_allclose(np.where(follows, later, result[1]), rewards, 0, 1e-8)


@every_robot
def test_steps_equal_those_recorded_from_gym(name):
    assert_replays(name)


@pytest.mark.slow
def test_every_dataset_name_replays_its_robots_steps():
    assert len(NAMES) == 69
    for name in NAMES:
        assert_replays(name)


@every_robot
def test_actions_are_clipped_before_they_are_charged_for(name):
    poses, actions = (column[:20] for column in recorded(name)[:2])
    env = make(name, 20)
    wild, tame = (step_from(env, poses, x) for x in (3 * actions, (3 * actions).clip(-1, 1)))
    np.testing.assert_array_equal(wild[0].states["obs"], tame[0].states["obs"])
    np.testing.assert_array_equal(wild[1], tame[1])


def test_an_episode_is_truncated_after_1000_steps():
    env = make("halfcheetah-expert-v2")
    env.reset(seed=0)
    endings = np.array([env.step(np.zeros((1, 6)))[2:4] for _ in range(1000)])
    assert np.argwhere(endings[..., 0]).tolist() == [[999, 1]]


@pytest.mark.parametrize(
    ("name", "returns"),
    [
        ("hopper-random-v0", (-20.272305, 3234.3)),
        ("halfcheetah-medium-expert-v1", (-280.178953, 12135.0)),
        ("walker2d-full-replay-v2", (1.629008, 4592.3)),
        ("ant-medium-replay-v2", (-325.6, 3879.7)),
    ],
)
def test_the_reference_returns_are_the_robots(name, returns):
    assert make(name).reference_returns == returns


@pytest.mark.parametrize("name", ["hopper", "Hopper-v2", "antmaze-umaze-v2"])
def test_a_wrong_name_lists_the_right_ones(name):
    with pytest.raises(PlugRLError, match=r"^Unknown d4rl-v1 task .*ant-expert-v2.*walker2d-.*$"):
        D4RLConfig(name=name)


def test_a_mujoco_with_other_physics_is_refused(monkeypatch):
    monkeypatch.setattr(mujoco, "__version__", "3.10.0")
    with pytest.raises(PlugRLError, match=r"^MuJoCo 3.10.0 .*--extra d4rl"):
        make("hopper-medium-v2")


@pytest.mark.slow
def test_the_client_takes_env_name_and_use_image(shell, dummy_port):
    flags = "--env.env-name walker2d-expert-v2 --env.use-image --env.max-episode-steps 3"
    shell.client(dummy_port, f"d4rl-v1 {flags} --recorder.episode-freq 1 --exp-name a").wait()
    first = shell.path("a/rollout/proc_000/sampled/ep_000001/env_000/obs/first")
    assert (first / "text.txt").read_text().strip() == "walker2d-expert-v2"
    with Image.open(first / "images/env.png") as image:
        assert image.size == (480, 480) and np.std(image) > 10
    [row] = shell.episodes("a")
    score = 100 * (row["return"] - 1.629008) / (4592.3 - 1.629008)
    assert row["normalized_score"] == pytest.approx(score)

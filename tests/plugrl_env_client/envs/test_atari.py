import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from plugrl_env_client.envs.atari.atari_env import AtariConfig
from plugrl_protocol.errors import PlugRLError

pytest.importorskip("ale_py")
pytest.importorskip("numba")

BREAKOUT = "BreakoutNoFrameskip-v4"


class FireOnReset(gym.Wrapper):
    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        if "FIRE" in (meanings := self.unwrapped.get_action_meanings()):
            observation, *_ = self.env.step(meanings.index("FIRE"))
        return observation, info


def make(name=BREAKOUT, num_envs=1, **settings):
    return gym.make_vec("atari-v1", num_envs, config=AtariConfig(name=name, **settings))


def reference(name, noop_max=30, fire_on_reset=True, episodic_life=False, **kwargs):
    pytest.importorskip("cv2")
    env = AtariPreprocessing(
        gym.make(name, frameskip=1, render_mode="rgb_array", **kwargs),
        noop_max=noop_max,
        terminal_on_life_loss=episodic_life,
        grayscale_newaxis=True,
    )
    return FrameStackObservation(FireOnReset(env) if fire_on_reset else env, 4)


def stack(observation, row=0):
    return np.array([observation.images[key][row] for key in "0123"])


def play_beside(env, theirs, seed, steps):
    """Hold one episode to the reference's. Returns its rewards and how it ended."""
    observation, _ = env.reset(options={"episode_seeds": [seed]})
    np.testing.assert_array_equal(stack(observation), theirs.reset(seed=seed)[0], strict=True)
    rewards = []
    for action in np.random.default_rng(seed).integers(theirs.action_space.n, size=steps):
        observation, *outcome, info = env.step([action])
        frames, *expected, their_info = theirs.step(action)
        assert np.array_equal(stack(observation), frames), f"step {len(rewards)}"
        assert [x[0] for x in outcome] == expected
        assert info["lives"][0] == their_info["lives"]
        rewards.append(expected[0])
        if any(expected[1:]):
            break
    return rewards, *expected[1:]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (BREAKOUT, {}),
        ("ALE/Breakout-v5", {}),
        ("ALE/Breakout-v5", {"noop_max": 0, "fire_on_reset": False}),
    ],
)
def test_whole_games_equal_gymnasiums_whatever_was_played_before(name, settings):
    env, theirs = make(name, **settings), reference(name, **settings)
    assert env.single_action_space == theirs.action_space
    for seed in 1, 2**32 - 1:
        _, terminated, truncated = play_beside(env, theirs, seed, 2000)
        assert terminated and not truncated


def test_rewards_are_not_clipped():
    name = "ALE/MsPacman-v5"  # It has no FIRE, too.
    rewards, *_ = play_beside(make(name), reference(name), 3, 120)
    assert max(rewards) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "PongNoFrameskip-v4",
        "DoubleDunkNoFrameskip-v4",  # Its reset steps through a menu.
        "ALE/Assault-v5",  # In these two, one game easily leaks into the next.
        "ALE/Qbert-v5",
        "ALE/Skiing-v5",  # Negative rewards.
        "ALE/Carnival-v5",  # These have screens of 214, 220, 230 and 250 lines.
        "ALE/Pooyan-v5",
        "ALE/JourneyEscape-v5",
        "ALE/AirRaid-v5",
    ],
)
def test_other_games_equal_gymnasiums(name):
    env, theirs = make(name), reference(name)
    for seed in 4, 5:
        play_beside(env, theirs, seed, 200)


def test_the_frame_limit_truncates_unless_a_step_limit_replaces_it(monkeypatch):
    monkeypatch.setitem(gym.spec(BREAKOUT).kwargs, "max_num_frames_per_episode", 101)
    rewards, terminated, truncated = play_beside(make(), reference(BREAKOUT), 0, 50)
    assert truncated and not terminated and len(rewards) < 25

    env = make(max_episode_steps=40)
    env.reset(seed=0)
    assert [env.step([0])[3][0] for _ in range(40)] == [False] * 39 + [True]


def test_a_first_life_equals_gymnasiums():
    env, theirs = make(episodic_life=True), reference(BREAKOUT, episodic_life=True)
    _, terminated, _ = play_beside(env, theirs, 6, 500)
    assert terminated and theirs.unwrapped.ale.lives() == 4


def test_lives_carry_one_game_on_and_keep_its_score():
    env, rng = make(episodic_life=True), np.random.default_rng(0)
    first = stack(env.reset(seed=0, options={"episode_seeds": [7]})[0])
    lives, total = [], 0
    while len(lives) < 5:
        _, rewards, terminated, _, info = env.step(rng.integers(4, size=1))
        total += rewards[0]
        if terminated[0]:
            lives.append(info["lives"][0])
            observation, _ = env.reset(options={"episode_seeds": [7]})
    assert lives == [4, 3, 2, 1, 0]
    assert info["score"][0] == total > 0
    assert np.array_equal(stack(observation), first)
    assert env.step([0])[4]["score"][0] == 0


def test_the_colour_image_is_the_whole_screen():
    env, theirs = make(render=True), reference(BREAKOUT)
    play_beside(env, theirs, 8, 5)
    theirs.step(2)
    np.testing.assert_array_equal(env.step([2])[0].images["env"][0], theirs.render(), strict=True)


@pytest.mark.parametrize("name", ["Breakout-v5", "Breakout-v4", "CartPole-v1"])
def test_a_wrong_name_lists_both_kinds(name):
    with pytest.raises(
        PlugRLError, match=r"Unknown atari-v1 game.*ALE/Pong-v5.*PongNoFrameskip-v4"
    ):
        make(name)


def test_bad_input_is_refused():
    with pytest.raises(PlugRLError, match="noop-max"):
        AtariConfig(noop_max=-1)
    env = make()
    env.reset(seed=0)
    for action in -1, 4, 0.5, np.nan:
        with pytest.raises(ValueError, match=r"not in Discrete\(4\)"):
            env.step([action])

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import ks_2samp

from plugrl_env_client.envs.classic.classic_env import ClassicConfig
from plugrl_protocol.errors import PlugRLError

# How far from zero each number of a tested state may be: past every ending, wall and clip.
REACH = {
    "CartPole-v1": [2.6, 3, 0.35, 3],
    "Acrobot-v1": [np.pi, np.pi, 4 * np.pi, 9 * np.pi],
    "Pendulum-v1": [20, 8],
    "MountainCar-v0": [1.2, 0.07],
    "MountainCarContinuous-v0": [1.2, 0.07],
}
every_task = pytest.mark.parametrize("name", REACH)


def make(name="CartPole-v1", num_envs=1, **settings):
    return gym.make_vec("classic-v1", num_envs, config=ClassicConfig(name=name, **settings))


def random_actions(env, rng):
    space = env.single_action_space
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=env.num_envs)
    return rng.uniform(2 * space.low, 2 * space.high, (env.num_envs, 1))


def start(env, **options):
    return env.reset(options=options)[0].states["obs"]


def flat(result):
    return np.column_stack([result[0].states["obs"], *result[1:4]])


def run_python(code):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SDL_", "PYGAME_", "DISPLAY"))}
    command = [sys.executable, "-c", f"import gymnasium as gym, plugrl_env_client.envs\n{code}"]
    done = subprocess.run(command, env=kept, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@every_task
def test_a_step_equals_gymnasiums(name):
    rng, env, reference = np.random.default_rng(0), make(name, 1000), gym.make(name).unwrapped
    states = rng.uniform(-1, 1, (1000, len(REACH[name]))) * REACH[name]
    actions = random_actions(env, rng)
    start(env, initial_state=states)
    observation, rewards, terminated, truncated, _ = env.step(actions)

    expected = []
    for state, action in zip(states, actions, strict=True):
        reference.reset()
        reference.state = state
        expected.append(reference.step(action)[:3])
    their_observations, their_rewards, their_endings = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose(observation.states["obs"], their_observations, 2e-7, 1e-9)
    np.testing.assert_allclose(rewards, their_rewards, 1e-12, 1e-12)
    np.testing.assert_array_equal(terminated, their_endings)
    assert terminated.any() == (name != "Pendulum-v1")
    assert not terminated.all() and not truncated.any()
    assert (observation.states["obs"].dtype, rewards.dtype) == (np.float32, np.float64)
    assert observation.text == name and observation.images == {}
    assert env.single_action_space == reference.action_space
    assert env.action_space == gym.vector.utils.batch_space(reference.action_space, 1000)


@every_task
@pytest.mark.parametrize("limit", [None, 3, 1200])
def test_the_time_limit_counts_each_rows_own_steps(name, limit):
    env = make(name, 2, max_episode_steps=limit)
    actions = random_actions(env, np.random.default_rng(0))
    env.reset(seed=0)
    env.step(actions)
    start(env, reset_indices=[1])
    steps = limit or gym.spec(name).max_episode_steps
    truncated = np.array([env.step(actions)[3] for _ in range(steps)])
    assert truncated.argmax(0).tolist() == [steps - 2, steps - 1]


def test_a_step_can_both_terminate_and_truncate():
    env = make(max_episode_steps=1)
    start(env, initial_state=[[2.4, 1, 0, 0]])
    assert [flag[0] for flag in env.step([0])[2:4]] == [True, True]


@every_task
def test_starts_have_gymnasiums_distribution(name):
    reference = gym.make(name)
    reference.reset(seed=0)
    theirs = np.array([reference.reset()[0] for _ in range(3000)])
    ours = start(make(name, 3000), episode_seeds=np.arange(3000))
    assert ks_2samp(ours, theirs).pvalue.min() > 1e-3


def test_the_numbers_of_a_start_are_unrelated_to_each_other_and_to_the_next_seeds():
    starts = start(make(num_envs=20_000), episode_seeds=np.arange(20_000))
    correlation = np.corrcoef(np.hstack([starts[1:], starts[:-1]]).T)
    assert np.abs(correlation - np.eye(8)).max() < 0.03


@every_task
def test_a_start_depends_only_on_its_episode_seed(name):
    alone = start(make(name), episode_seeds=[2**32 - 1])
    env = make(name, 5)
    env.reset(seed=1)
    expected = env.step(random_actions(env, np.random.default_rng(0)))[0].states["obs"]
    np.testing.assert_array_equal(start(env, reset_indices=[], episode_seeds=[]), expected)
    expected[3] = alone[0]
    np.testing.assert_array_equal(
        start(env, reset_indices=[3], episode_seeds=[2**32 - 1]), expected
    )


@every_task
def test_stepping_some_rows_equals_stepping_all(name):
    rng = np.random.default_rng(0)
    whole, parts = (make(name, 7, max_episode_steps=4) for _ in range(2))
    whole.reset(seed=3)
    parts.reset(seed=3)
    for _ in range(5):
        actions, order = random_actions(whole, rng), rng.permutation(7)
        expected = flat(whole.step(actions))
        for rows in (order[::2], order[:0], order[1::2]):
            result = flat(parts.step_rows(rows, actions[rows]))
            np.testing.assert_array_equal(result, expected[rows])


def test_results_are_not_overwritten_later():
    env = make(num_envs=3, max_episode_steps=2)
    first, result = start(env), env.step([0, 1, 0])
    kept = first.copy(), flat(result)
    env.step([1, 1, 1])
    env.reset()
    np.testing.assert_array_equal(first, kept[0])
    np.testing.assert_array_equal(flat(result), kept[1])


@pytest.mark.parametrize(("name", "values"), [("CartPole-v1", [1, 0]), ("Pendulum-v1", [[9], [1]])])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int32, np.int64])
def test_actions_of_any_dtype_may_be_read_only(name, values, dtype):
    env, actions, rows = make(name, 2), np.array(values, dtype), np.arange(2, dtype=np.int32)
    actions.flags.writeable = False
    env.reset(seed=0)
    expected = flat(env.step(values))
    env.reset(seed=0)
    np.testing.assert_array_equal(flat(env.step_rows(rows, actions)), expected)


@pytest.mark.parametrize(
    ("rows", "actions", "error", "message"),
    [
        ([0, 1], [0, 2], ValueError, r"Action 2 for row 1 is not in Discrete\(2\)"),
        ([0, 1], [0, -1], ValueError, "Action -1 "),
        ([0, 1], [0, 0.5], ValueError, "Action 0.5 "),
        ([0, 1], [0, np.nan], ValueError, "Action nan "),
        ([0, 1], [0], ValueError, r"actions of shape \(2,\), not \(1,\)"),
        ([0, 1], [[0], [1]], ValueError, r"actions of shape \(2,\), not \(2, 1\)"),
        ([0, 2], [0, 0], IndexError, "Row 2 is out of range for 2 envs"),
        ([0, -1], [0, 0], IndexError, "Row -1 "),
        ([True, False], [0, 0], ValueError, "rows must be a vector of integers"),
    ],
)
def test_a_bad_step_is_refused_and_moves_nothing(rows, actions, error, message):
    env, twin = make(num_envs=2), make(num_envs=2)
    env.reset(seed=0)
    twin.reset(seed=0)
    with pytest.raises(error, match=message):
        env.step_rows(rows, actions)
    np.testing.assert_array_equal(flat(env.step([0, 0])), flat(twin.step([0, 0])))


def test_an_initial_state_needs_one_row_for_each_restarted_env():
    with pytest.raises(ValueError, match=r"initial_state of shape \(1, 4\), not \(2, 4\)"):
        start(make(num_envs=2), reset_indices=[1], initial_state=np.zeros((2, 4)))


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(PlugRLError, match=r"Did you mean CartPole-v1\? Choose from: Acrobot-v1"):
        make("cartpole-v1")


@every_task
def test_frames_are_gymnasiums(name):
    env, reference = make(name, 2, render=True), gym.make(name, render_mode="rgb_array").unwrapped
    states = np.outer([0.1, -0.4], REACH[name])
    frames = env.reset(options={"initial_state": states})[0].images["env"]
    reference.reset()
    for state, frame in zip(states, frames, strict=True):
        reference.state = state
        np.testing.assert_array_equal(frame, reference.render())
    np.testing.assert_array_equal(env.render_rows([1])["env"], frames[1:])
    assert env.render_rows([])["env"].shape == frames[:0].shape
    env.defer_images = True
    assert env.reset()[0].images == {}
    env.close()


def test_a_new_process_imports_late_loads_cached_kernels_and_renders_silently():
    make()
    output = run_python(
        """
import sys
from plugrl_env_client.envs.classic.classic_env import ClassicConfig
print([name for name in ("numba", "pygame", "mujoco") if name in sys.modules])
env = gym.make_vec("classic-v1", config=ClassicConfig(render=True))
print([len(kernel.stats.cache_hits) for kernel in (env._draw, env._restart, env._step)])
print(env.reset()[0].images["env"].shape)
"""
    )
    assert output.splitlines() == ["[]", "[1, 1, 1]", "(1, 400, 600, 3)"]

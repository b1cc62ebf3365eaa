import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import ks_2samp

from plugrl_env_client.envs.mujoco.loading import load_env
from plugrl_env_client.envs.mujoco.mujoco_env import MuJoCoConfig
from plugrl_protocol.errors import PlugRLError

BATCHED = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5", "Ant-v5", "Humanoid-v5"]
OTHERS = ["InvertedPendulum-v5", "Reacher-v5", "Hopper-v4"]
ENDLESS = ["HalfCheetah-v5", "Swimmer-v5", "Reacher-v5"]
every_task = pytest.mark.parametrize("name", BATCHED + OTHERS)
both_paths = pytest.mark.parametrize("name", ["Hopper-v5", "Reacher-v5"])


def make(name, num_envs=1, **settings):
    return gym.make_vec("mujoco-v1", num_envs, config=MuJoCoConfig(name=name, **settings))


def random_actions(env, rng):
    """A third of their numbers are out of bounds."""
    return 1.5 * rng.uniform(env.action_space.low, env.action_space.high)


def start(env, **options):
    return env.reset(options=options)[0].states["obs"]


def table(result):
    observation, *outcome, info = result
    return np.column_stack([observation.states["obs"], *outcome, *info.values()])


def place(reference, pose):
    reference.reset(seed=0)
    reference.set_state(*np.split(pose, [reference.model.nq]))


def visited_poses(reference, count, rng):
    """Poses of a robot that flails on after it falls, some of them lifted or sped up."""
    poses = []
    for step in range(count):
        if step % 50 == 0:
            reference.reset(seed=step)
        reference.step(rng.uniform(reference.action_space.low, reference.action_space.high))
        pose = reference.state_vector()
        if step % 7 == 0:
            pose[2 if reference.model.nq > reference.model.nv else 1] += 0.9
        if step % 11 == 0:
            pose[-1] = 150
        poses.append(pose)
    return np.array(poses)


def assert_row_equals(result, row, expected):
    observation, rewards, terminated, _, info = result
    np.testing.assert_allclose(observation.states["obs"][row], expected[0], 1e-6, 1e-6)
    assert rewards[row] == pytest.approx(expected[1], abs=1e-7)
    assert terminated[row] == expected[2]
    scalars = {key: value for key, value in expected[4].items() if np.ndim(value) == 0}
    assert {key: value[row] for key, value in info.items()} == pytest.approx(scalars, abs=1e-7)


@every_task
def test_a_step_equals_gymnasiums(name):
    rng, env, reference = np.random.default_rng(0), make(name, 100), load_env(name)
    poses, actions = visited_poses(reference, 100, rng), random_actions(env, rng)
    first = start(env, initial_state=poses)
    result = env.step(actions)
    contacts = 0
    for row, pose in enumerate(poses):
        place(reference, pose)
        np.testing.assert_allclose(first[row], reference._get_obs(), 1e-6, 1e-6)
        assert_row_equals(result, row, reference.step(actions[row]))
        contacts += reference.data.ncon

    observation, rewards, terminated, truncated, _ = result
    assert contacts or name in ("Swimmer-v5", "InvertedPendulum-v5", "Reacher-v5")
    assert terminated.any() == (name not in ENDLESS)
    assert not terminated.all() and not truncated.any()
    assert (observation.states["obs"].dtype, rewards.dtype) == (np.float32, np.float64)
    assert observation.text == name and observation.images == {}
    assert env.single_action_space == reference.action_space
    assert env.action_space == gym.vector.utils.batch_space(reference.action_space, 100)


@pytest.mark.parametrize("name", [name for name in BATCHED if name != "Swimmer-v5"])
def test_every_part_of_a_tumbled_robot_hits_the_floor_as_in_gymnasium(name):
    rng, env, reference = np.random.default_rng(2), make(name, 60), load_env(name)
    model = reference.model
    poses = np.hstack([np.tile(model.qpos0, (60, 1)), rng.normal(size=(60, model.nv))])
    height, turn = (2, slice(3, 7)) if model.nq > model.nv else (1, slice(2, 3))
    poses[:, height] += rng.uniform(0, 0.3, 60) - model.body_pos[1, 2]
    poses[:, turn] = rng.uniform(-np.pi, np.pi, poses[:, turn].shape)
    start(env, initial_state=poses)
    actions = random_actions(env, rng)
    result, touched = env.step(actions), set()
    for row, pose in enumerate(poses):
        place(reference, pose)
        touched.update(reference.data.contact.geom.ravel())
        assert_row_equals(result, row, reference.step(actions[row]))
    assert len(touched) == model.ngeom


@every_task
def test_a_trajectory_equals_gymnasiums(name):
    rng, env = np.random.default_rng(1), make(name, 2)
    references = [load_env(name) for _ in range(2)]
    poses = visited_poses(references[0], 3, rng)[1:]
    start(env, initial_state=poses)
    for reference, pose in zip(references, poses, strict=True):
        place(reference, pose)
    for _ in range(25):
        actions = random_actions(env, rng)
        result = env.step(actions)
        for row, reference in enumerate(references):
            assert_row_equals(result, row, reference.step(actions[row]))


@pytest.mark.parametrize(
    ("name", "limit", "steps"),
    [
        ("Hopper-v5", None, 1000),
        ("Hopper-v5", 3, 3),
        ("Reacher-v5", None, 50),
        ("Reacher-v5", 60, 60),
    ],
)
def test_the_time_limit_counts_each_rows_own_steps(name, limit, steps):
    env = make(name, 2, max_episode_steps=limit)
    actions = np.zeros(env.action_space.shape)
    env.reset(seed=0)
    env.step(actions)
    start(env, reset_indices=[1])
    truncated = np.array([env.step(actions)[3] for _ in range(steps)])
    assert truncated.argmax(0).tolist() == [steps - 2, steps - 1]


def test_a_step_can_both_terminate_and_truncate():
    env = make("Hopper-v5", max_episode_steps=1)
    start(env, initial_state=[[0, 1.25, 0.5] + [0] * 9])
    assert [flag[0] for flag in env.step([[0, 0, 0]])[2:4]] == [True, True]


@pytest.mark.parametrize("name", BATCHED)
def test_starts_have_gymnasiums_distribution(name):
    reference, env = load_env(name), make(name, 2000)
    reference.reset(seed=0)
    theirs = []
    for _ in range(2000):
        reference.reset()
        theirs.append(reference.state_vector())
    start(env, episode_seeds=np.arange(2000))
    # Poses, since observations leave out the place on the floor.
    assert ks_2samp(env._batch.poses(env.all_rows), theirs).pvalue.min() > 1e-4


@pytest.mark.parametrize("name", OTHERS)
def test_other_tasks_start_as_gymnasiums_do_from_that_seed(name):
    expected = load_env(name).reset(seed=7)[0].astype(np.float32)
    np.testing.assert_array_equal(start(make(name), episode_seeds=[7])[0], expected)


@every_task
def test_an_episode_depends_only_on_its_seed_and_actions(name):
    rng, alone, env = np.random.default_rng(0), make(name), make(name, 3)
    env.reset(seed=1)
    for _ in range(20):
        expected = env.step(random_actions(env, rng))[0].states["obs"]
    np.testing.assert_array_equal(start(env, reset_indices=[], episode_seeds=[]), expected)
    expected[1] = start(alone, episode_seeds=[2**32 - 1])[0]
    restarted = start(env, reset_indices=[1], episode_seeds=[2**32 - 1])
    np.testing.assert_array_equal(restarted, expected)
    for _ in range(20):
        actions = random_actions(env, rng)
        np.testing.assert_array_equal(
            table(env.step(actions))[1:2], table(alone.step(actions[1:2]))
        )


@every_task
def test_stepping_some_rows_equals_stepping_all(name):
    rng = np.random.default_rng(0)
    whole, parts = make(name, 5, max_episode_steps=8), make(name, 5, max_episode_steps=8)
    np.testing.assert_array_equal(*(start(env, episode_seeds=range(5)) for env in (whole, parts)))
    pairs = []
    for _ in range(10):
        actions, order = random_actions(whole, rng), rng.permutation(5)
        expected = table(whole.step(actions))
        pairs += [(parts.step_rows(r, actions[r]), expected[r]) for r in (order[::2], order[1::2])]
        assert len(table(parts.step_rows([], []))) == 0
    # Compared only now, to show that later calls overwrite no result.
    parts.reset()
    for result, rows in pairs:
        np.testing.assert_array_equal(table(result), rows)


@both_paths
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_actions_of_any_dtype_may_be_read_only(name, dtype):
    env, twin = make(name), make(name)
    actions = np.broadcast_to(dtype(100), env.action_space.shape)
    np.testing.assert_array_equal(start(env, episode_seeds=[0]), start(twin, episode_seeds=[0]))
    np.testing.assert_array_equal(table(env.step(actions)), table(twin.step(actions.tolist())))


@both_paths
def test_wrong_shapes_and_rows_are_refused(name):
    env = make(name, 2)
    actions = np.zeros(env.action_space.shape)
    env.reset(seed=0)
    with pytest.raises(ValueError, match=r"actions of shape \(2, \d\), not \(\d,\)"):
        env.step(actions[0])
    for row in (2, -1):
        with pytest.raises(IndexError, match=f"Row {row} is out of range for 2 envs"):
            env.step_rows([0, row], actions)
    with pytest.raises(ValueError, match=r"initial_state of shape \(2, \d+\), not \(2, 3\)"):
        start(env, initial_state=np.zeros((2, 3)))


@pytest.mark.parametrize("name", ["Hopper", "Hopper-v2", "CartPole-v1"])
def test_a_wrong_name_lists_the_right_ones(name):
    with pytest.raises(PlugRLError, match=r"^Unknown mujoco-v1 task .*Hopper-v5.*Reacher-v5.*$"):
        make(name)


def test_a_task_that_needs_an_older_mujoco_says_so():
    with pytest.raises(PlugRLError, match=r"^Cannot build Pusher-v4: .*mujoco.*$"):
        make("Pusher-v4")


def test_instability_is_logged(caplog, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make("HalfCheetah-v5")
    for _ in range(2):
        start(env, initial_state=[[0] * 9 + [1e30] * 9])
        env.step([[0] * 6])
    assert [record.name for record in caplog.records] == [load_env.__module__] * 2
    assert "The simulation is unstable" in caplog.text
    assert tuple(capfd.readouterr()) == ("", "") and not list(tmp_path.iterdir())


@pytest.fixture
def run_headless(tmp_path):
    """GL backends are chosen once in a process, so each rendering test has its own."""

    def run(code, **variables):
        unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")
        variables |= {key: value for key, value in os.environ.items() if key not in unset}
        header = (
            "import os, numpy as np\n"
            "from plugrl_env_client.envs.mujoco.mujoco_env import MuJoCoConfig, MuJoCoEnv\n"
            "make = lambda name, n: MuJoCoEnv(MuJoCoConfig(name=name, render=True), n)\n"
        )
        command = [sys.executable, "-c", header + code]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert (done.stderr, done.returncode, list(tmp_path.iterdir())) == ("", 0, [])
        return done.stdout.strip()

    return run


def test_frames_show_each_row_whatever_else_the_process_draws(run_headless):
    code = """
import gc, gymnasium as gym
env = make("HalfCheetah-v5", 2)
poses = np.zeros((2, 18))
poses[1, [0, 2]] = 30, 1
frames = env.reset(options={"initial_state": poses})[0].images["env"]

other = make("Reacher-v5", 2)
first, second = other.reset(seed=0)[0].images["env"]
assert (first != second).any()
assert np.array_equal(env.render_rows([1])["env"], frames[1:])
other.close()
assert np.array_equal(env.render_rows([0])["env"], frames[:1])
del other
gc.collect()
assert np.array_equal(env.render_rows([0, 1])["env"], frames)
assert env.render_rows([])["env"].shape == (0, 480, 480, 3)
env.defer_images = True
assert env.step(np.zeros((2, 6)))[0].images == {}
env.close()

reference = gym.make("HalfCheetah-v5", render_mode="rgb_array", camera_name="track").unwrapped
reference.set_state(poses[1, :9], poses[1, 9:])
assert np.array_equal(frames[1], reference.render())
reference.close()
print(os.environ["MUJOCO_GL"])
"""
    assert run_headless(code) == "egl"


NO_EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull}


@pytest.mark.parametrize("variables", [{"MUJOCO_GL": "osmesa"}, NO_EGL])
def test_osmesa_renders_when_asked_for_or_when_egl_fails(run_headless, variables):
    code = """
frame = make("InvertedPendulum-v5", 1).reset()[0].images["env"]
print(os.environ["MUJOCO_GL"], frame.std() > 1)
"""
    assert run_headless(code, **variables) == "osmesa True"


def test_without_gl_states_work_and_rendering_names_the_packages(run_headless):
    code = """
from plugrl_protocol.errors import PlugRLError
MuJoCoEnv().reset()
try:
    make("Hopper-v5", 1)
except PlugRLError as error:
    print(error)
"""
    # MuJoCo refuses OSMesa when PyOpenGL is tied to another platform.
    [line] = run_headless(code, PYOPENGL_PLATFORM="egl", **NO_EGL).splitlines()
    assert "apt-get install libegl1" in line and "libosmesa6" in line


@both_paths
def test_mujoco_times_its_stages_only_by_a_clock_that_the_user_has_set(name):
    env, ticks = make(name), []
    start(env)
    import mujoco  # Only now, as the env chooses the GL backend.

    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string("<mujoco/>"))
    env.step(env.action_space.sample())
    mujoco.mj_step(model, data)
    assert not any(timer.duration for timer in data.timer)
    mujoco.set_mjcb_time(lambda: ticks.append(None) or 0.0)
    try:
        env.step(env.action_space.sample())
    finally:
        mujoco.set_mjcb_time(None)
    assert ticks

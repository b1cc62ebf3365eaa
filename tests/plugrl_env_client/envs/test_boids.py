import functools

import dense_boids
import gymnasium as gym
import numpy as np
import pytest

from plugrl_env_client.envs.boids.boids_env import BoidsConfig

pytest.importorskip("numba")


def make(num_envs, **settings):
    return gym.make_vec("boids-v1", num_envs, config=BoidsConfig(**settings))


def start(env, **options):
    return env.reset(options=options)[0].states["obs"]


def random_turns(seen, rng):
    """A third of them are out of bounds."""
    return rng.uniform(-1.5, 1.5, (len(seen), 1))


def flocking_turns(seen, rng):
    return dense_boids.flocking_rule(seen).astype(np.float64)


def assert_step_equals_dense(env, actions, dense_step=None):
    dense_step = dense_step or functools.partial(dense_boids.step, np)
    (x, y, headings), seen, expected = dense_step(*env.poses().T, actions)
    observation, rewards, *_ = env.step(actions)
    np.testing.assert_allclose(observation.states["obs"], seen, 1e-6, 1e-6)
    np.testing.assert_allclose(rewards, expected, 0, 1e-12)
    poses = env.poses()
    np.testing.assert_allclose(poses[:, :2], np.column_stack([x, y]), 0, 1e-12)
    np.testing.assert_allclose(np.exp(1j * poses[:, 2]), np.exp(1j * np.array(headings)), 0, 1e-13)
    return observation.states["obs"]


# Grids of one, two and three cells across, and sides that are no whole number of cells.
@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 9, 15, 100, 250])
@pytest.mark.parametrize("policy", [random_turns, flocking_turns])
def test_every_step_equals_the_dense_versions(count, policy):
    env, rng = make(count), np.random.default_rng(count)
    seen = start(env, episode_seeds=rng.integers(2**32, size=count))
    np.testing.assert_allclose(seen, dense_boids.sense(np, *env.poses().T)[0], 1e-6, 1e-6)
    for _ in range(200):
        seen = assert_step_equals_dense(env, policy(seen, rng))


@pytest.mark.parametrize("count", [3, 5, 300])
def test_a_flock_crowded_around_the_corner_equals_the_dense_version(count):
    env, rng = make(count), np.random.default_rng(0)
    poses = rng.uniform(-2, 2, (count, 3))
    poses[:2, :2] = -1e-20  # Two boids in one place, which rounds to the far edges.
    seen = start(env, initial_state=poses)
    np.testing.assert_allclose(seen, dense_boids.sense(np, *poses.T)[0], 1e-6, 1e-6)
    assert (seen[:, 6] == np.float32((count - 1) / 6)).all()
    for _ in range(10):
        seen = assert_step_equals_dense(env, random_turns(seen, rng))


@pytest.mark.slow
def test_a_large_flock_equals_the_jitted_dense_version():
    jax = pytest.importorskip("jax")
    env, rng = make(2000), np.random.default_rng(0)
    seen = env.reset(seed=0)[0].states["obs"]
    with jax.enable_x64():
        dense_step = jax.jit(functools.partial(dense_boids.step, jax.numpy))
        for _ in range(3):
            seen = assert_step_equals_dense(env, random_turns(seen, rng), dense_step)


def test_a_worked_example():
    env, up = make(4), np.pi / 2  # The side is 20.
    # The first boid has one neighbour close on its left, across the edge, and one far on its right.
    start(env, initial_state=[[0.5, 4, up], [19.5, 4, up], [6.5, 5, 0], [10, 14, up]])
    observation, rewards, *_ = env.step(np.zeros((4, 1)))
    cohesion, alignment, separation = [0, -0.3], [0.5, -0.5], [0, -0.5]
    expected = [*cohesion, *alignment, *separation, 2 / 6]
    np.testing.assert_allclose(observation.states["obs"][[0, 3]], [expected, [0] * 7], 0, 1e-7)
    np.testing.assert_allclose(rewards[[0, 3]], [0.5 + 0.5 * 2 / 6 - 1, 0], 0, 1e-12)
    assert observation.states["obs"].dtype == np.float32 and observation.images == {}


@pytest.mark.parametrize(
    ("policy", "low", "high"), [(random_turns, 20, 45), (flocking_turns, 200, 300)]
)
def test_flocking_pays_and_random_turns_do_not(policy, low, high):
    env, rng, returns = make(100), np.random.default_rng(0), 0
    observation, _ = env.reset(seed=0)
    for step in range(1, 201):
        observation, rewards, terminated, truncated, _ = env.step(
            policy(observation.states["obs"], rng)
        )
        returns += rewards
        assert not terminated.any() and (truncated == (step == 200)).all()
    assert low < returns.mean() < high


def test_a_restarted_boid_joins_the_others_where_they_are_with_a_clock_of_its_own():
    env, straight = make(9, max_episode_steps=3), np.zeros((9, 1))
    env.reset(seed=0)
    before, poses = env.step(straight)[0].states["obs"], env.poses()
    np.testing.assert_array_equal(start(env, reset_indices=[], episode_seeds=[]), before)
    seen = start(env, reset_indices=[8], initial_state=poses[:1] + 1)
    np.testing.assert_array_equal(seen[:8], before[:8])
    np.testing.assert_array_equal(env.poses()[:8], poses[:8])
    np.testing.assert_allclose(seen[8], dense_boids.sense(np, *env.poses().T)[0][8], 1e-6, 1e-6)
    truncated = np.array([env.step(straight)[3] for _ in range(3)])
    assert truncated.argmax(0).tolist() == [1] * 8 + [2]


def test_boids_that_share_a_seed_start_apart_all_over_the_torus():
    env = make(2500)
    start(env, episode_seeds=np.full(2500, 2**32 - 1))
    counts, _ = np.histogramdd(env.poses(), 2, [(0, 500), (0, 500), (-np.pi, np.pi)])
    assert counts.sum() == len(np.unique(env.poses(), axis=0)) == 2500
    assert counts.min() > 250


def test_bad_numbers_are_refused_and_change_nothing():
    env = make(2)
    env.reset(seed=0)
    poses = env.poses()
    with pytest.raises(ValueError, match="row 1 is NaN"):
        env.step([[0], [np.nan]])
    with pytest.raises(ValueError, match=r"actions of shape \(2, 1\), not \(1,\)"):
        env.step(np.zeros(1))
    with pytest.raises(ValueError, match="initial_state must be finite"):
        start(env, initial_state=[[0, 0, 0], [np.inf, 0, 0]])
    np.testing.assert_array_equal(env.poses(), poses)


def test_a_frame_shows_the_flock_with_y_up_and_rings_its_own_boid():
    env = make(4, render=True)  # 24 pixels to a unit.
    poses = [[5, 15, np.pi / 2], [15, 5, 0], [15, 15, 0], [5, 5, 0]]
    frames = env.reset(options={"initial_state": poses})[0].images["env"]
    assert frames.shape == (4, 480, 480, 3)
    is_ring = (frames == 255).all(3)
    for ring, centre in zip(is_ring[:2], [(120, 120), (360, 360)], strict=True):
        np.testing.assert_allclose(np.argwhere(ring).mean(0), centre, atol=1)
    is_boid = (frames[0] != frames[0, 0, 0]).any(2) & ~is_ring[0]
    # A nose reaches further from the centre than a tail.
    assert is_boid[120 - 26, 120] and not is_boid[120 + 26, 120]
    assert is_boid[360, 360 + 26] and not is_boid[360, 360 - 26]

    snapshots = env.snapshot_rows([3, 1])
    assert (env.step(np.zeros((4, 1)))[0].images["env"] != frames).any()
    np.testing.assert_array_equal(env.render_snapshots(snapshots)["env"], frames[[3, 1]])
    assert env.render_rows([])["env"].shape == (0, 480, 480, 3)

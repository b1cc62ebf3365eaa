import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from robosuite_reference import (
    in_fresh_process,
    play,
    random_actions,
    sent_observations,
    start_robosuite,
)

from plugrl_env_client.envs.robosuite.robomimic_env import RobomimicConfig, RobomimicEnv
from plugrl_protocol.errors import PlugRLError, missing_extra
from plugrl_protocol.seeds import EpisodeSeeds

# Not `importorskip`, since robosuite must first be imported by the env.
if reason := missing_extra("robomimic", ["robosuite"]):
    pytest.skip(reason, allow_module_level=True)


def make(num_envs=1, **settings):
    return contextlib.closing(RobomimicEnv(RobomimicConfig(**settings), num_envs))


def lift_the_cube(env, steps):
    """Hover over the cube, go down, close the gripper and rise. Yields what each step gives."""
    observation, _ = env.reset(seed=0)
    for step in range(steps):
        states = observation.states
        offset = states["object"][0, :3] - states["robot0_eef_pos"][0]
        offset[2] += 0.06 if step < 12 else 0 if step < 34 else 0.1
        action = [*np.clip(20 * offset, -1, 1), 0, 0, 0, -1 if step < 26 else 1]
        observation, rewards, terminated, truncated, info = env.step([action])
        yield rewards[0], terminated[0], truncated[0], info["success"][0]


def test_a_scripted_controller_lifts_the_cube_and_ends_as_a_success():
    with make(name="lift", render=False) as env:
        outcomes = list(lift_the_cube(env, 50))
    first = outcomes.index((1, True, False, True))
    assert first > 34 and set(outcomes[:first]) == {(0, False, False, False)}


def test_success_need_not_end_the_episode():
    with make(name="lift", render=False, terminate_on_success=False, horizon=50) as env:
        *_, before, last = lift_the_cube(env, 50)
    assert (before, last) == ((1, False, False, True), (1, False, True, True))


def test_chosen_states_and_an_untouched_global_generator():
    np.random.seed(5)
    with make(2, name="can", render=False, low_dim_keys=("object", "robot0_eef_pos")) as env:
        observation, _ = env.reset(options={"reset_indices": [1]})
        env.step_rows([1], random_actions(1))
        with pytest.raises(ValueError, match="Row 0 must be reset"):
            env.step(random_actions(2))
    assert np.random.random() == np.random.RandomState(5).random()
    assert list(observation.states) == ["object", "robot0_eef_pos"] and not observation.images
    assert observation.states["object"].any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "can-image"}, "Did you mean can-img.*lift, lift-img, square"),
        ({"low_dim_keys": ("robot1_eef_pos",)}, "Did you mean robot0_eef_pos"),
        ({"horizon": 0}, "--env.horizon must be at least 1"),
        ({"agentview_image_size": (64, 0)}, "--env.agentview-image-size must be at least 1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(PlugRLError, match=message):
        RobomimicConfig(**settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arms", "horizon"),
    [("lift", 1, 400), ("can", 1, 400), ("square", 1, 400), ("transport", 2, 700)],
)
def test_cameras_and_horizon_of_each_name(name, arms, horizon):
    with make(name=name, agentview_image_size=(500, 700)) as env:
        shapes = {key: x.shape for key, x in env.reset()[0].images.items()}
    assert shapes == {"agentview": (1, 500, 700, 3)}
    with make(name=f"{name}-img") as env:
        shapes = {key: x.shape[1:] for key, x in env.reset(seed=0)[0].images.items()}
        env.defer_images = True
        endings = [env.step(np.zeros((1, 7 * arms)))[2:4] for _ in range(horizon)]
    wrists = {f"robot{arm}_eye_in_hand": (96, 96, 3) for arm in range(arms)}
    assert shapes == {"agentview": (256, 256, 3)} | wrists
    assert np.argwhere(endings).tolist() == [[horizon - 1, 1, 0]]


@pytest.mark.slow
def test_what_is_sent_equals_robosuite_with_its_cameras_on(shell):
    actions, seed = random_actions(12), int(EpisodeSeeds(3)(np.array([0]))[0])
    expected = in_fresh_process(play, start_robosuite, ("PickPlaceCan", seed), actions)
    sent = sent_observations(shell, "robomimic-v1 --runner.seed 3", actions)
    assert [steps for steps, _ in sent] == [0, 5, 5, 10, 10, 12]
    for steps, observation in sent:
        assert (len(observation["images"]), len(observation["states"])) == (2, 8)
        for key, image in observation["images"].items():
            assert_array_equal(image[0], expected[steps][f"{key}_image"][::-1])
        for key, state in observation["states"].items():
            assert_array_equal(state[0], expected[steps][key.replace("object", "object-state")])


@pytest.mark.slow
def test_envs_in_one_process_give_a_solo_runs_frames():
    def episode(env, seeds):
        env.reset(options={"episode_seeds": seeds})
        for action in random_actions(2):
            observation, *_ = env.step([action] * len(seeds))
        return observation.images | observation.states

    with make(name="lift-img") as solo:
        first = episode(solo, [1])
        with make(2, name="lift-img") as pair:
            together = episode(pair, [2, 1])
        second = episode(solo, [2])  # After the others have closed their contexts.
    for key, values in together.items():
        assert_array_equal(values, np.concatenate([second[key], first[key]]))
    assert (first["agentview"] != second["agentview"]).any()


@pytest.mark.slow
def test_states_alone_load_no_headless_backend(shell):
    code = (
        "import gymnasium as gym, os, sys; "
        "from plugrl_env_client.envs.robosuite.robomimic_env import RobomimicConfig as Config; "
        "gym.make_vec('robomimic-v1', config=Config(render=False)).reset(); "
        "print(repr(os.environ['MUJOCO_GL']), 'OpenGL' in sys.modules)"
    )
    process = shell.run(f'python -c "{code}"', MUJOCO_GL="")
    assert (process.out, process.err) == ("'' False\n", "")

"""`gym-v1`, against the Gymnasium envs that it runs."""

import contextlib
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from plugrl_env_client.envs.gym.gym_env import GymConfig
from plugrl_protocol.errors import PlugRLError

NO_ROWS = np.zeros(0, np.int64)
LOCAL_MODULE = """
import gymnasium as gym
import numpy as np
from gymnasium import spaces

class Walk(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, size=5):
        self.size = size
        place = spaces.Discrete(size)
        self.observation_space = spaces.Dict(at=place, goal=place, mission=spaces.Text(20))

    def observe(self):
        return {"at": self.at, "goal": self.goal, "mission": f"go to {self.goal}"}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.choice(self.size, 2, replace=False)
        return self.observe(), {}

    def step(self, action):
        self.at = np.clip(self.at + {0: -1, 1: 1}[action], 0, self.size - 1)
        won = self.at == self.goal
        info = {"is_success": won, "note": "home"} if won else {"is_success": won}
        return self.observe(), float(won), won, False, info

gym.register("lab/Walk-v0", Walk, max_episode_steps=4)
"""


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:

        def make(name, count=2, **config):
            env = gym.make_vec("gym-v1", num_envs=count, config=GymConfig(name=name, **config))
            stack.callback(env.close)
            return env

        yield make


@pytest.fixture
def scripted(make):
    """Builds `gym-v1` over envs that always observe one value, and keep their last action."""

    def scripted(space=None, value=0, actions=None, infos=({}, {}), **config):
        built = []

        class Scripted(gym.Env):
            observation_space = Discrete(2) if space is None else space
            action_space = Discrete(2) if actions is None else actions

            def __init__(self):
                self.info = infos[len(built)]
                built.append(self)

            def reset(self, seed=None, options=None):
                return value, {}

            def step(self, action):
                self.action = action
                return value, np.array([0.5]), False, False, self.info

        gym.register("Scripted-v0", Scripted)
        return make("Scripted-v0", len(infos), **config), built

    yield scripted
    del gym.registry["Scripted-v0"]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_rows_follow_gymnasium_from_their_episode_seeds(make, name):
    env, plain = make(name, 3), gym.make(name)
    env.reset(seed=0)
    env.single_action_space.seed(0)
    for seed in range(5):
        got, _ = env.reset(options={"reset_indices": [1], "episode_seeds": [seed]})
        got, (wanted, _), ended = got.take(np.array([1])), plain.reset(seed=seed), False
        while not ended:
            flat = np.concatenate(list(got.states.values()), axis=1)
            assert flat.dtype == np.float32 and got.text == name and not got.images
            np.testing.assert_array_equal(flat, [spaces.flatten(plain.observation_space, wanted)])
            action = env.single_action_space.sample()
            got, *outcome, _ = env.step_rows(np.array([1]), np.array([action]))
            wanted, *expected, _ = plain.step(action)
            assert [column[0] for column in outcome] == expected
            ended = any(expected[1:])


@pytest.mark.parametrize(("limit", "length"), [(None, 200), (7, 7), (230, 230)])
def test_the_time_limit_is_the_envs_own_unless_set(make, limit, length):
    env = make("MountainCar-v0", 1, max_episode_steps=limit)
    env.reset(seed=0)
    endings = [tuple(np.ravel(env.step([1])[2:4])) for _ in range(length)]
    assert endings == [(False, False)] * (length - 1) + [(False, True)]


def test_kwargs_reach_the_env(make):
    observation, _ = make("FrozenLake-v1", kwargs='{"map_name": "8x8"}').reset(seed=0)
    assert observation.states["obs"].shape == (2, 64)


def test_nested_observations_become_images_states_and_text(scripted):
    space = Dict(
        arm=Dict(joints=Box(-9, 9, (2, 2), np.float64), grip=Box(0, 1, ())),
        pair=Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3], start=[1, 0])]),
        flags=MultiBinary(2),
        count=Discrete(10**6),
        codes=pixels(7, 7, 3),
        hwc=pixels(8, 9, 3),
        chw=pixels(3, 8, 9),
        env=pixels(8, 9),
        stack=pixels(2, 8, 9, 3),
        mission=spaces.Text(9),
    )
    space.seed(0)
    value = space.sample() | {"pair": (1, np.array([1, 2])), "mission": "go left"}
    env, _ = scripted(space, value)
    env.defer_images = True
    observation, _ = env.reset(seed=0)
    assert {key: state[1].tolist() for key, state in observation.states.items()} == {
        "arm.joints": pytest.approx(value["arm"]["joints"].ravel()),
        "arm.grip": [value["arm"]["grip"]],
        "pair.0": [0, 0, 1],
        "pair.1": [1, 0, 0, 0, 1],
        "flags": value["flags"].tolist(),
        "count": [value["count"]],
        "codes": value["codes"].ravel().tolist(),
    }
    assert {key: image[1].tolist() for key, image in observation.images.items()} == {
        "hwc": value["hwc"].tolist(),
        "chw": value["chw"].transpose(1, 2, 0).tolist(),
        "obs.env": value["env"][..., None].tolist(),
        "stack.0": value["stack"][0].tolist(),
        "stack.1": value["stack"][1].tolist(),
    }
    assert observation.text == ["go left"] * 2
    nothing = env.step_rows(NO_ROWS, NO_ROWS)[0]
    assert nothing.images["chw"].shape == (0, 8, 9, 3) and nothing.states["pair.1"].shape == (0, 5)


@pytest.mark.parametrize(
    ("space", "announced"),
    [
        (Discrete(3, start=-1), None),
        (Box(-1, 1, (2, 3)), None),
        (MultiDiscrete([2, 5]), None),
        (MultiBinary(3), None),
        (
            Dict(a=Box(-1, 1, (2, 1)), b=Tuple([Box(0, 3, (1,))])),
            Box(np.float32([-1, -1, 0]), np.float32([1, 1, 3])),
        ),
        (
            Tuple([Discrete(3, start=2), MultiBinary(2), MultiDiscrete([4])]),
            MultiDiscrete([3, 2, 2, 4], start=[2, 0, 0, 0]),
        ),
        (Dict(move=Discrete(4)), Discrete(4)),
    ],
)
def test_actions_arrive_as_values_of_the_envs_space(scripted, space, announced):
    env, built = scripted(actions=space)
    assert env.single_action_space == (space if announced is None else announced)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = env.action_space.sample()
    assert env.step(actions)[1].tolist() == [0.5, 0.5]

    def numbers(value):
        if isinstance(value, dict | tuple):
            parts = value.values() if isinstance(value, dict) else value
            return [number for part in parts for number in numbers(part)]
        assert type(value) in (int, np.ndarray)
        return np.ravel(value).tolist()

    for plain, action in zip(built, actions, strict=True):
        assert plain.action in space
        assert numbers(plain.action) == np.ravel(action).tolist()


def test_info_keeps_scalars_and_marks_the_rows_that_have_them(scripted):
    first = {"speed": np.array(1.5), "phase": "start", "mask": np.ones(2), "more": {"a": 1}}
    env, _ = scripted(infos=[first, {"speed": 2, "phase": "over", "is_success": np.float32(1)}])
    env.reset(seed=0)
    assert {key: column.tolist() for key, column in env.step([0, 0])[4].items()} == {
        "speed": [1.5, 2],
        "phase": ["start", "over"],
        "is_success": [0, 1],
        "_is_success": [False, True],
        "success": [0, 1],
        "_success": [False, True],
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actions": Tuple([Discrete(2), Box(0, 1)])}, "mix continuous and discrete"),
        ({"actions": spaces.Text(3)}, "an action must be made of Box"),
        ({"space": Dict(seen=spaces.Sequence(Discrete(2)))}, "'seen' is a Sequence space"),
        ({"space": Dict({"a.b": Box(0, 1), "a": Dict(b=Box(0, 1))})}, "both named 'a.b'"),
        ({"value": -1}, r"-1 is outside Discrete\(2\)"),
        ({"space": Box(0, 1, (3,)), "value": np.zeros(4)}, "does not fit its observation_space"),
        ({"render": True}, "has no images, and cannot render"),
    ],
)
def test_an_env_that_cannot_be_mapped_is_named(scripted, settings, message):
    with pytest.raises(PlugRLError, match=f"^Scripted-v0.*{message}.*$"):
        scripted(**settings)[0].reset(seed=0)


def test_observed_images_stand_in_where_an_env_cannot_render(scripted):
    env, _ = scripted(pixels(8, 8, 3), np.zeros((8, 8, 3), np.uint8), render=True)
    assert list(env.reset(seed=0)[0].images) == ["obs"]
    assert env.render_rows(env.all_rows) == {}


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Reacher-v5"])
def test_each_row_is_drawn_as_it_would_be_alone(make, name):
    kwargs = json.dumps({"width": 64, "height": 48} if name == "Reacher-v5" else {})
    pair = make(name, render=True, kwargs=kwargs)
    frames = pair.reset(options={"episode_seeds": [1, 2]})[0].images["env"]
    assert frames.dtype == np.uint8 and (frames[0] != frames[1]).any()
    alone = make(name, 1, render=True, kwargs=kwargs)
    np.testing.assert_array_equal(
        alone.reset(options={"episode_seeds": [2]})[0].images["env"][0], frames[1]
    )
    if name == "Reacher-v5":  # Closing one pygame env shuts pygame down for all.
        alone.close()
    np.testing.assert_array_equal(pair.render_rows(pair.all_rows)["env"], frames)
    assert pair.render_rows(NO_ROWS)["env"].shape == (0, *frames.shape[1:])
    pair.defer_images = True
    assert not pair.step(pair.action_space.sample())[0].images


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "CartPol-v1"}, "Unknown Gymnasium id 'CartPol-v1'.*CartPole.*MODULE:CartPol-v1"),
        ({"name": "CartPole-v9"}, "Unknown Gymnasium id.*v1"),
        ({"name": "not an id"}, "Malformed environment ID"),
        ({"name": "absent_module:Walk-v0"}, "No module named 'absent_module'"),
        ({"name": "Needy-v0"}, "Cannot build Needy-v0: No module named 'absent_package'"),
        ({"kwargs": "{g: 1}"}, "--env.kwargs must be a JSON object.*column 2"),
        ({"kwargs": "[1]"}, "--env.kwargs must be a JSON object"),
        ({"kwargs": '{"colour": 1}'}, "unexpected keyword argument 'colour'"),
        ({"kwargs": '{"colour": 1}', "render": True}, "^Cannot build.*'colour'"),
        ({"name": "FrozenLake-v1", "kwargs": '{"map_name": "9x9"}'}, "KeyError: '9x9'"),
    ],
)
def test_a_mistake_gets_one_line(make, monkeypatch, settings, message):
    monkeypatch.setitem(gym.registry, "Needy-v0", EnvSpec("Needy-v0", "absent_package:Env"))
    with pytest.raises(PlugRLError, match=message) as raised:
        make(**{"name": "CartPole-v1"} | settings)
    assert "\n" not in str(raised.value)


def test_gymnasiums_warnings_do_not_bury_an_error(shell, dummy_port):
    line = shell.client(dummy_port, "gym-v1 --env.name Hopper-v3").error()
    assert "Cannot build Hopper-v3" in line


def test_a_module_in_the_working_directory_runs_in_several_processes(shell, dummy_port):
    (shell.folder / "walks.py").write_text(LOCAL_MODULE)
    flags = "--num-envs 3 --num-procs 2 --total-episodes 60 --exp-name walk"
    shell.client(dummy_port, f"gym-v1 --env.name walks:lab/Walk-v0 {flags}").wait()
    rows = shell.episodes("walk")
    assert len(rows) == 60
    outcomes = {(row["return"], row["terminated"], row["success"], row.get("note")) for row in rows}
    assert outcomes == {(1, True, True, "home"), (0, False, False, None)}
    assert {row["length"] for row in rows if not row["success"]} == {4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "at_least"),
    [
        ("walks:lab/Walk-v0", 0.95),
        ("""FrozenLake-v1 --env.kwargs '{"is_slippery": false}'""", 0.95),
        ("Blackjack-v1", -0.15),  # Random play scores -0.39, and the best -0.04.
    ],
)
def test_ppo_learns_from_mapped_observations(shell, flags, at_least):
    (shell.folder / "walks.py").write_text(LOCAL_MODULE)
    shell.run(f"plugrl train gym-v1 --env.name {flags} --algo.global-steps 40960 --exp-name run")
    shell.run("plugrl eval runs/run --total-episodes 2000 --policy.deterministic --exp-name score")
    assert shell.json("score/summary.json")["mean_return"] >= at_least

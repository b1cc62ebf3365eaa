"""One env, written to the original PlugRL's API alone, by each route of discovery."""

import shutil
from pathlib import Path

import pytest

import plugrl_env_client

SOURCE = """
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from plugrl_env_client.cli import main
from plugrl_env_client.envs.base_env import Action, BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config


@register_env_config("Guess-v1")
@dataclass
class GuessConfig(BaseEnvConfig):
    prize: float = 1.0


@register_env("Guess-v1", max_episode_steps=4, best_reward_threshold_for_success=1.0, choices=2)
class GuessEnv(BaseEnv):
    def __init__(self, config, num_envs=1, process_id=None, total_processes=None, choices=0):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = gym.spaces.Discrete(choices)

    def draw(self):
        self.answer = self.np_random.integers(2, size=self.num_envs)
        return Observation(images={}, states={"hint": self.answer[:, None]}, text="guess")

    def reset(self, *, seed=None, options=None):
        self.seed_rngs(seed)
        if options.get("reset_indices") is None:
            return self.draw(), {}
        return Observation({}, {"hint": self.answer[:, None]}, "guess"), {}

    def step(self, actions: Action):
        rewards = (actions == self.answer).astype(np.float32) * self.config.prize
        never = np.zeros(self.num_envs, bool)
        return self.draw(), rewards, never, never, {}


if __name__ == "__main__":
    main()
"""


def install(shell, route, source=SOURCE):
    """Returns how commands name the env, and the variables that they need."""
    (site := shell.folder / "site").mkdir()
    if route == "file":
        (site / "my-guess.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
        return "site/my-guess.py", {}
    if route == "folder":
        package = Path(plugrl_env_client.__file__).parent
        shutil.copytree(package, site / package.name)
        (site / package.name / "envs/mine").mkdir()
        (site / package.name / "envs/mine/guess_env.py").write_text(source)
        (site / package.name / "envs/broken_env.py").write_text("raise SystemExit('broken')")
    else:
        (site / "guess.py").write_text(source)
        (about := site / "guess-1.dist-info").mkdir()
        (about / "METADATA").write_text("Name: guess\nVersion: 1\n")
        (about / "entry_points.txt").write_text("[plugrl.envs]\nbroken = absent\nguess = guess\n")
    return "guess-v1", {"PYTHONPATH": str(site)}


ROUTES = ("file", "folder", "entry point")


@pytest.mark.parametrize("route", ROUTES)
def test_it_runs_in_workers(shell, dummy_port, route):
    name, variables = install(shell, route)
    line = f"{name} --num-procs 2 --num-envs 3 --env.prize 2 --exp-name a"
    client = shell.client(dummy_port, line, **variables).wait()
    assert client.err.count("Skip loading env module") == (route != "file")
    rows = shell.episodes("a")
    assert len(rows) == 6 and all(row["length"] == 4 and row["return"] % 2 == 0 for row in rows)
    assert all(row["success"] == (row["return"] > 0) for row in rows)


@pytest.mark.parametrize(
    "route", [ROUTES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in ROUTES[1:])]
)
def test_it_is_trained_and_scored(shell, route):
    name, variables = install(shell, route)
    flags = "--num-procs 2 --algo.train-itrs 10 --algo.learning-rate 3e-3 --exp-name a"
    shell.run(f"plugrl train {name} {flags}", **variables)
    shell.run("plugrl eval runs/a --seed 1 --exp-name scores", **variables)
    assert shell.json("scores/summary.json")["mean_return"] > 3.8


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("self.single_action_space", "self.space", "Guess-v1 has no action space"),
        ("__init__(config, num_envs,", "__init__(config, 1,", "must pass num_envs on"),
        ("never, never, {}", "never, {}", "not a tuple of 4"),
        ("never, never, {}", "never, False, {}", "truncated must be booleans of shape (2,)"),
        ("return self.draw(), {}", "return self.draw()", "what reset returned"),
        ("import numpy", "import no_numpy", "No module named 'no_numpy'"),
        ('@register_env("Guess-v1"', '# @register_env("Guess-v1"', "registers no env"),
    ],
)
def test_a_mistake_in_it_gets_one_line(shell, dummy_port, old, new, problem):
    name, _ = install(shell, "file", SOURCE.replace(old, new))
    assert problem in shell.client(dummy_port, f"{name} --num-envs 2").error()


def test_the_env_in_the_manual_runs(shell, dummy_port):
    page = (Path(__file__).parents[2] / "docs/custom-envs.md").read_text()
    name, _ = install(shell, "file", page.split("```python")[1].split("```")[0])
    shell.client(
        dummy_port, f"{name} --env.speed 0.2 --num-envs 20 --runner.seed 0 --exp-name a"
    ).wait()
    assert {row["success"] for row in shell.episodes("a")} == {True, False}


@pytest.mark.slow
def test_a_file_that_registers_an_imported_class_with_a_required_flag(shell):
    source = SOURCE.replace("@dataclass\n", "@dataclass(kw_only=True)\n").replace(
        "float = 1.0", "float"
    )
    install(shell, "entry point", source)
    (shell.folder / "site/again.py").write_text(
        "from guess import *\n"
        "register_env_config('again-v1')(GuessConfig)\n"
        "register_env('again-v1', 4, choices=2)(GuessEnv)\n"
    )
    line = "plugrl train site/again.py --algo.train-itrs 1 --exp-name a"
    assert "--env.prize" in shell.start(line).error()
    shell.run(f"{line} --env.prize 3")
    assert shell.json("a/client_config.json")["env_file"].endswith("again.py")

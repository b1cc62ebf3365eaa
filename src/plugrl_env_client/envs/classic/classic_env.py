"""Gymnasium's classic control tasks, stepped by compiled loops."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.classic.tasks import TASKS
from plugrl_env_client.envs.gl_backend import use_headless_pygame
from plugrl_env_client.envs.inputs import as_rows, checked_floats, checked_rows, initial_states
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.errors import unknown_name

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)


@register_env_config("classic-v1")
@dataclass
class ClassicConfig(BaseEnvConfig):
    name: str = "CartPole-v1"
    """CartPole-v1, Acrobot-v1, Pendulum-v1, MountainCar-v0 or MountainCarContinuous-v0."""
    render: bool = False
    """Add the image `env` to observations."""

    def __post_init__(self) -> None:
        if self.name not in TASKS:
            raise unknown_name("classic-v1 task", self.name, TASKS)


@register_env("classic-v1")
class ClassicEnv(BaseEnv):
    """Gymnasium's classic control tasks, such as CartPole, compiled with Numba."""

    extra = "classic"
    requires = ("numba", "pygame")
    simulators = ("gymnasium",)
    truncates = is_trusted = True
    min_group_size = 512

    def __init__(self, config: ClassicConfig | None = None, *args: Any, **kwargs: Any) -> None:
        from plugrl_env_client.envs.classic.kernels import compile_task

        super().__init__(config or ClassicConfig(), *args, **kwargs)
        task, spec = TASKS[self.config.name], gym.spec(self.config.name)
        if self.config.render:
            use_headless_pygame()
        # Gymnasium's env gives the spaces, and draws whichever state it is handed.
        spare: Any = gym.make(spec, render_mode="rgb_array").unwrapped
        self._spare = spare
        self.single_action_space = space = spare.action_space
        self._action_shape: tuple[int, ...] = space.shape
        self._limit = self.config.max_episode_steps or spec.max_episode_steps
        choices = int(space.n) if isinstance(space, gym.spaces.Discrete) else 0
        self._draw, self._restart, self._step = compile_task(task, choices)

        self._state_size = len(task.start)
        self._observation_size = spare.observation_space.shape[0]
        self._states = np.zeros((self.num_envs, self._state_size))
        self._latest = np.zeros((self.num_envs, self._observation_size), np.float32)
        self._elapsed = np.zeros(self.num_envs, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        starts = initial_states(options, len(rows), self._state_size)
        if starts is None:
            starts = np.empty((len(rows), self._state_size))
            self._draw(seeds, starts)
        self._restart(self._states, self._latest, self._elapsed, rows, starts)
        states = {"obs": self._latest.copy()}
        return Observation(self.images(self.all_rows), states, self.config.name), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        rows = as_rows(rows)
        count = len(rows)
        actions = checked_floats("actions", actions, (count, *self._action_shape)).ravel()
        # NumPy allocates these faster than Numba hands its own arrays back.
        observations, rewards = np.empty((count, self._observation_size), _FLOAT32), np.empty(count)
        terminated, truncated = np.empty(count, _BOOL), np.empty(count, _BOOL)
        bad = self._step(
            self._states,
            self._latest,
            self._elapsed,
            self._limit,
            rows,
            actions,
            observations,
            rewards,
            terminated,
            truncated,
        )
        if bad >= 0:
            checked_rows(rows, self.num_envs)
            raise ValueError(
                f"Action {actions[bad]:g} for row {rows[bad]} is not in {self.single_action_space}"
            )
        observation = Observation(self.images(rows), {"obs": observations}, self.config.name)
        return observation, rewards, terminated, truncated, {}

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        return self.render_snapshots(self.snapshot_rows(rows)) if self.config.render else {}

    def snapshot_rows(self, rows: IndexArray) -> np.ndarray:
        return self._states[checked_rows(rows, self.num_envs)]

    def render_snapshots(self, snapshots: np.ndarray) -> dict[str, ImageArray]:
        if not len(snapshots):
            return {"env": self._frame(self._states[0])[None][:0]}
        return {"env": np.array([self._frame(state) for state in snapshots], order="C")}

    def close_extras(self, **kwargs: Any) -> None:
        self._spare.close()

    def _frame(self, state: np.ndarray) -> ImageArray:
        # Pendulum would draw `last_u` as an arrow, but an action is no part of a state.
        self._spare.state, self._spare.last_u = state, None
        return self._spare.render()

"""Resets, steps and draws a vector env, whichever of the optional abilities it has."""

from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import BaseEnv, Observation, StepResult
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol import checks
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.rows import Rows, any_of
from plugrl_protocol.spaces import ActionSpace


class Driver:
    def __init__(self, env: Any, name: str, slots: Slots) -> None:
        self.name = name
        self.num_envs: int = env.num_envs
        self._env, self._slots = env, slots
        self._base: BaseEnv = env.unwrapped
        # An env that writes `step` means it to run, even if a parent class can step rows.
        self.steps_rows = type(self._base).step is BaseEnv.step
        self.min_group_size = self._base.min_group_size
        self._draws = type(self._base).render_rows is not BaseEnv.render_rows
        self._base.defer_images = self._draws
        self.action_space = describe_space(env.single_action_space, name)
        self.action_dtype: np.dtype = env.single_action_space.dtype
        self._latest: Observation | None = None
        self._ended = np.zeros(self.num_envs, bool)
        self._has_stepped = False

    def reset(self, slots: np.ndarray) -> Observation:
        """Start the episodes that `slots` hold. Returns the whole batch, less deferred images."""
        ids, seeds = self._slots.episode_ids, self._slots.seeds
        if self._latest is None:
            self._latest = self._first_reset(slots)
        elif len(slots) or self.steps_rows:
            options = {"episode_ids": ids[slots], "episode_seeds": seeds[slots]}
            self._latest = self._env.reset(options=options | {"reset_indices": slots.copy()})[0]
            self._ended[slots] = False
        return self._latest

    def _first_reset(self, slots: np.ndarray) -> Observation:
        """Every row is reset. Those with no episode of their own borrow the first one's start."""
        ids, seeds, idle = self._slots.episode_ids, self._slots.seeds, ~self._slots.playing
        ids[idle], seeds[idle] = ids[slots[0]], seeds[slots[0]]
        options = {"episode_ids": ids.copy(), "episode_seeds": seeds.copy()}
        observation = self._env.reset(seed=int(seeds[slots[0]]), options=options)[0]
        self._check_observation(observation, self.num_envs, "reset")
        return observation

    def step(self, rows: Rows, actions: np.ndarray) -> StepResult:
        """Step `rows`, which must be all of them unless the env steps rows."""
        if self.steps_rows:
            observation, rewards, terminated, truncated, info = self._env.step_rows(
                rows.ids, actions
            )
        else:
            if any_of(self._ended):
                self.reset(self._ended.nonzero()[0])  # Idle rows: they must be stepped too.
            observation, rewards, terminated, truncated, info = self._env.step(actions)
        rewards = np.array(rewards, np.float64)
        terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        if not self._has_stepped:
            self._check_step(rows.count, observation, rewards, terminated, truncated)
        if not self.steps_rows:
            self._latest, self._ended = observation, terminated | truncated
        return observation, rewards, terminated, truncated, info or {}

    def with_images(self, observation: Observation, slots: np.ndarray) -> Observation:
        """Complete an observation of `slots` that is about to be sent."""
        if self._draws and (frames := self._base.render_rows(slots)):
            return Observation(observation.images | frames, observation.states, observation.text)
        return observation

    def _check_step(self, count: int, observation: Any, *columns: np.ndarray) -> None:
        self._has_stepped = True
        self._check_observation(observation, count, "step")
        for name, column in zip(("rewards", "terminated", "truncated"), columns, strict=True):
            if column.shape != (count,):
                raise PlugRLError(
                    f"{self.name}: step must return {name} of shape ({count},), not {column.shape}"
                )

    def _check_observation(self, observation: Any, count: int, method: str) -> None:
        if not isinstance(observation, Observation):
            kind = type(observation).__name__
            raise PlugRLError(f"{self.name}: {method} must return an Observation, not a {kind}")
        try:
            checks.observation(
                observation.images, observation.states, observation.texts(count), count
            )
        except ProtocolError as error:
            raise PlugRLError(f"{self.name}: in what {method} returned, {error}") from None


def describe_space(space: gym.Space[Any], name: str) -> ActionSpace:
    low: Any
    high: Any
    if isinstance(space, gym.spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, gym.spaces.Discrete):
        low, high = space.start, space.start + space.n - 1
    elif isinstance(space, gym.spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, gym.spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise PlugRLError(f"{name}: an action must be one array, which {space} is not")

    def flat(bound: Any) -> tuple[float | None, ...]:
        return tuple(float(value) if np.isfinite(value) else None for value in np.ravel(bound))

    return ActionSpace(np.shape(low), flat(low), flat(high), np.dtype(space.dtype).kind != "f")

"""What robomimic and LIBERO share: a simulation for each row, stepped and drawn one by one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.inputs import checked_floats, checked_rows

if TYPE_CHECKING:
    from plugrl_env_client.envs.robosuite.simulation import Simulation

Readings = dict[str, np.ndarray]
"""One env's arrays by name."""


class RobosuiteBatch(BaseEnv):
    """A row has no simulation until its first episode, and shows zeros until then."""

    truncates = resets_lazily = True
    min_group_size = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._simulations: dict[int, Simulation] = {}
        self._started = np.zeros(self.num_envs, bool)
        self._elapsed = np.zeros(self.num_envs, np.int64)
        self._next_id = 0

    def _declare(
        self,
        action_size: int,
        state_sizes: dict[str, int],
        image_sizes: dict[str, tuple[int, int]],
        limit: int,
        ends_on_success: bool = True,
    ) -> None:
        self.single_action_space = Box(-1, 1, (action_size,), np.float32)
        self._states = {key: np.zeros((self.num_envs, n)) for key, n in state_sizes.items()}
        self._action_size, self._image_sizes = action_size, image_sizes
        self._limit, self._ends_on_success = self.config.max_episode_steps or limit, ends_on_success

    def _start(self, row: int, episode_id: int, seed: int) -> Readings:
        """Start an episode in `_simulations[row]`, building that if need be."""
        raise NotImplementedError

    def _states_from(self, readings: Readings) -> Readings:
        raise NotImplementedError

    def _images_from(self, frames: Readings) -> Readings:
        raise NotImplementedError

    def _text(self, rows: IndexArray) -> Any:
        raise NotImplementedError

    def _info(self, rows: IndexArray) -> dict[str, Any]:
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        if seed is not None:
            self._next_id = 0
        if (ids := (options or {}).get("episode_ids")) is None:
            ids = range(self._next_id, self._next_id + len(rows))
            self._next_id += len(rows)
        for row, episode_id, episode_seed in zip(rows.tolist(), ids, seeds.tolist(), strict=True):
            self._keep(row, self._start(row, int(episode_id), episode_seed))
        self._started[rows], self._elapsed[rows] = True, 0
        return self._observe(self.all_rows), self._info(self.all_rows)

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        rows = checked_rows(rows, self.num_envs)
        actions = checked_floats("actions", actions, (len(rows), self._action_size))
        if len(idle := rows[~self._started[rows]]):
            raise ValueError(f"Row {idle[0]} must be reset before it is stepped")
        rewards, success = np.zeros(len(rows)), np.zeros(len(rows), bool)
        for i, row in enumerate(rows.tolist()):
            readings, rewards[i], success[i] = self._simulations[row].step(actions[i])
            self._keep(row, readings)
        self._elapsed[rows] += 1
        terminated, truncated = success & self._ends_on_success, self._elapsed[rows] >= self._limit
        info = {"success": success} | self._info(rows)
        return self._observe(rows), rewards, terminated, truncated, info

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        rows = checked_rows(rows, self.num_envs)
        sizes = self._image_sizes
        images = {key: np.zeros((len(rows), *size, 3), np.uint8) for key, size in sizes.items()}
        for i in self._started[rows].nonzero()[0]:
            for key, image in self._images_from(self._simulations[rows[i]].draw()).items():
                images[key][i] = image
        return images

    def close_extras(self, **kwargs: Any) -> None:
        while self._simulations:
            self._simulations.popitem()[1].close()

    def _keep(self, row: int, readings: Readings) -> None:
        for key, values in self._states_from(readings).items():
            self._states[key][row] = values

    def _observe(self, rows: IndexArray) -> Observation:
        states = {key: values[rows] for key, values in self._states.items()}
        return Observation(self.images(rows), states, self._text(rows))

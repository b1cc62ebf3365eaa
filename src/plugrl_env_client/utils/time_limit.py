"""The time limit of envs that keep none themselves."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    IndexArray,
    Observation,
    StepResult,
    reset_indices,
)


class TimeLimit(VectorWrapper):
    env: BaseEnv

    def __init__(self, env: BaseEnv, max_episode_steps: int) -> None:
        super().__init__(env)
        self.max_episode_steps = max_episode_steps
        self._elapsed = np.zeros(env.num_envs, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._elapsed[reset_indices(options, np.arange(self.num_envs))] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Action) -> StepResult:
        return self._count(slice(None), self.env.step(actions))

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        return self._count(rows, self.env.step_rows(rows, actions))

    def _count(self, rows: IndexArray | slice, result: StepResult) -> StepResult:
        self._elapsed[rows] += 1
        is_over = self._elapsed[rows] >= self.max_episode_steps
        # A malformed result passes unchanged, for the runner to say what is wrong with it.
        if not (isinstance(result, tuple) and len(result) == 5):
            return result
        observation, rewards, terminated, truncated, info = result
        if (flags := np.asarray(truncated)).shape == is_over.shape and flags.dtype.kind in "biu":
            truncated = np.logical_or(flags, is_over)
        return observation, rewards, terminated, truncated, info

"""A list of ordinary Gymnasium envs, driven as the rows of one batch."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import BoolArray, IndexArray, RewardArray


class PlainEnvs:
    """Observations stay as each env gave them, for the family to map to images and states."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs = envs
        self.observations: list[Any] = [None] * len(envs)
        """The latest of each row."""

    def reset(self, rows: IndexArray, seeds: IndexArray) -> None:
        for row, seed in zip(rows.tolist(), seeds.tolist(), strict=True):
            self.observations[row], _ = self.envs[row].reset(seed=seed)

    def step(
        self, rows: IndexArray, actions: Any
    ) -> tuple[RewardArray, BoolArray, BoolArray, dict[str, np.ndarray]]:
        """Return the rewards, `terminated`, `truncated` and the scalars of the infos."""
        rewards = np.zeros(len(rows))
        terminated, truncated = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        infos = []
        for i, row in enumerate(rows.tolist()):
            result = self.envs[row].step(actions[i])
            self.observations[row], rewards[i], terminated[i], truncated[i], info = result
            infos.append(info)
        return rewards, terminated, truncated, _shared_scalars(infos)


def _shared_scalars(infos: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """An array for each key under which every info has a number."""
    columns = {key: [info.get(key) for info in infos] for key in (infos[0] if infos else ())}
    return {
        key: np.array(values)
        for key, values in columns.items()
        if all(isinstance(value, Real | np.bool_) for value in values)
    }

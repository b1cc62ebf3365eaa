"""A list of ordinary Gymnasium envs, driven as the rows of one batch."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import BoolArray, IndexArray, RewardArray

_SCALARS = (float, int, str, np.number, np.bool_)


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
            self.observations[row], *outcome, info = self.envs[row].step(actions[i])
            # As slices, which also take the arrays of one number that some envs return.
            rewards[i : i + 1], terminated[i : i + 1], truncated[i : i + 1] = outcome
            infos.append(info)
        return rewards, terminated, truncated, _scalars(infos)


def _scalars(infos: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """An array for each key that holds numbers or strings.

    As in Gymnasium's vector envs, `_key` marks the rows that have a key which others lack.
    """
    found: dict[str, dict[int, Any]] = {}
    for i, info in enumerate(infos):
        for key, value in info.items() if isinstance(info, dict) else ():
            if isinstance(value, _SCALARS) or (isinstance(value, np.ndarray) and not value.ndim):
                found.setdefault(key, {})[i] = value
    columns = {}
    for key, by_row in found.items():
        # One row's type must not change another's.
        is_mixed = len(set(map(type, by_row.values()))) > 1
        columns[key] = values = np.array(list(by_row.values()), object if is_mixed else None)
        if len(values) < len(infos):
            columns[f"_{key}"] = mask = np.zeros(len(infos), bool)
            mask[list(by_row)] = True
            columns[key] = np.zeros(len(infos), values.dtype)
            columns[key][mask] = values
    return columns

"""An env whose whole trajectory is known, for checking clients and servers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    IndexArray,
    Observation,
    StepResult,
    reset_indices,
)
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least


@register_env_config("probe-v1")
@dataclass
class ProbeConfig(BaseEnvConfig):
    action_dim: int = 3
    """Numbers in an action."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "action_dim", prefix="env.")


@register_env("probe-v1")
class ProbeEnv(BaseEnv):
    """A known trajectory: shows its step count and last action, and pays 1 a step."""

    is_trusted = True
    min_group_size = 512

    def __init__(self, config: ProbeConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or ProbeConfig(), *args, **kwargs)
        self.single_action_space = Box(-1, 1, (self.config.action_dim,), np.float32)
        self._time = np.zeros((self.num_envs, 1))
        self._action = np.zeros((self.num_envs, self.config.action_dim))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows = reset_indices(options, self.all_rows)
        self._time[rows] = self._action[rows] = 0
        return self._observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        self._time[rows] += 1
        self._action[rows] = actions
        terminated = self._time[rows, 0] >= 3 + 2 * (rows % 3)
        return self._observe(rows), np.ones(len(rows)), terminated, np.zeros(len(rows), bool), {}

    def _observe(self, rows: IndexArray) -> Observation:
        return Observation({}, {"t": self._time[rows], "a": self._action[rows]}, "probe")

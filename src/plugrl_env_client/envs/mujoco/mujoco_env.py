"""Gymnasium's MuJoCo tasks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import BaseEnvConfig
from plugrl_env_client.envs.mujoco.base import BaseMuJoCoEnv
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.errors import unknown_name

if TYPE_CHECKING:
    from plugrl_env_client.envs.mujoco.batches import Batch


@register_env_config("mujoco-v1")
@dataclass
class MuJoCoConfig(BaseEnvConfig):
    name: str = "HalfCheetah-v5"
    """Any of Gymnasium's MuJoCo tasks, such as Hopper-v5, Ant-v5 or Reacher-v5."""
    render: bool = False
    """Add the image `env` to observations."""

    def __post_init__(self) -> None:
        names = [
            name
            for name, spec in gym.registry.items()
            if str(spec.entry_point).startswith("gymnasium.envs.mujoco.")
        ]
        if self.name not in names:
            raise unknown_name("mujoco-v1 task", self.name, names)


@register_env("mujoco-v1")
class MuJoCoEnv(BaseMuJoCoEnv):
    """Gymnasium's MuJoCo tasks, such as HalfCheetah, stepped in batches."""

    extra = "mujoco"
    is_trusted = True
    state_dtype = np.float32

    def __init__(self, config: MuJoCoConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or MuJoCoConfig(), *args, **kwargs)

    def _load(self) -> tuple[Any, "Batch"]:
        from plugrl_env_client.envs.mujoco.batches import ArrayBatch, GymnasiumBatch
        from plugrl_env_client.envs.mujoco.floor_contacts import with_floor_pairs
        from plugrl_env_client.envs.mujoco.loading import load_env
        from plugrl_env_client.envs.mujoco.tasks import TASKS

        name = self.config.name
        spare = load_env(name)
        if name not in TASKS:
            return spare, GymnasiumBatch([load_env(name) for _ in range(self.num_envs)])
        model = with_floor_pairs(spare.model, spare.fullpath)
        return spare, ArrayBatch(TASKS[name], model, spare.frame_skip, self.num_envs)

"""Gymnasium's MuJoCo tasks."""

# What imports MuJoCo is imported only when an env is built, after the GL backend is chosen.
from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.gl_backend import choose_gl_backend
from plugrl_env_client.envs.inputs import checked_floats, checked_rows, initial_states
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.errors import unknown_name

if TYPE_CHECKING:
    from plugrl_env_client.envs.mujoco.batches import Batch
    from plugrl_env_client.envs.mujoco.camera import Camera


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
class MuJoCoEnv(BaseEnv):
    """Gymnasium's MuJoCo tasks, such as HalfCheetah, stepped in batches."""

    extra = "mujoco"
    requires = ("mujoco", "imageio")
    truncates = is_trusted = True
    min_group_size = 8

    _camera: Camera | None = None

    def __init__(self, config: MuJoCoConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or MuJoCoConfig(), *args, **kwargs)
        if self.config.render:
            choose_gl_backend()

        from plugrl_env_client.envs.mujoco.batches import ArrayBatch, GymnasiumBatch
        from plugrl_env_client.envs.mujoco.camera import Camera
        from plugrl_env_client.envs.mujoco.floor_contacts import with_floor_pairs
        from plugrl_env_client.envs.mujoco.loading import load_env
        from plugrl_env_client.envs.mujoco.tasks import TASKS

        name = self.config.name
        spare = load_env(name)
        self._batch: Batch
        if name in TASKS:
            model = with_floor_pairs(spare.model, spare.fullpath)
            self._batch = ArrayBatch(TASKS[name], model, spare.frame_skip, self.num_envs)
        else:
            self._batch = GymnasiumBatch([load_env(name) for _ in range(self.num_envs)])
        if self.config.render:
            self._camera = Camera(spare)
        self.single_action_space = spare.action_space
        self.action_space = batch_space(spare.action_space, self.num_envs)
        self._action_size, self._pose_size = spare.model.nu, spare.model.nq + spare.model.nv
        self._limit = self.config.max_episode_steps or gym.spec(name).max_episode_steps or np.inf
        self._latest = np.zeros((self.num_envs, *spare.observation_space.shape), np.float32)
        self._elapsed = np.zeros(self.num_envs, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        poses = initial_states(options, len(rows), self._pose_size)
        if len(rows):
            self._latest[rows] = self._batch.restart(rows, seeds, poses)
            self._elapsed[rows] = 0
        return self._observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        rows = checked_rows(rows, self.num_envs)
        actions = checked_floats("actions", actions, (len(rows), self._action_size))
        self._latest[rows], rewards, terminated, info = self._batch.step(rows, actions)
        self._elapsed[rows] = elapsed = self._elapsed[rows] + 1
        return self._observe(rows), rewards, terminated, elapsed >= self._limit, info

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        return self.render_snapshots(self.snapshot_rows(rows)) if self._camera else {}

    def snapshot_rows(self, rows: IndexArray) -> np.ndarray:
        return self._batch.poses(checked_rows(rows, self.num_envs))

    def render_snapshots(self, snapshots: np.ndarray) -> dict[str, ImageArray]:
        return {"env": self._camera.draw(snapshots)} if self._camera else {}

    def close_extras(self, **kwargs: Any) -> None:
        if self._camera is not None:
            self._camera.close()

    def _observe(self, rows: IndexArray) -> Observation:
        return Observation(self.images(rows), {"obs": self._latest.take(rows, 0)}, self.config.name)

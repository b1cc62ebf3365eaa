"""What mujoco-v1 and d4rl-v1 have in common."""

# What imports MuJoCo is imported only when an env is built, after the GL backend is chosen.
from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.gl_backend import choose_gl_backend, do_without_gl
from plugrl_env_client.envs.inputs import checked_floats, checked_rows, initial_states

if TYPE_CHECKING:
    from plugrl_env_client.envs.mujoco.batches import Batch
    from plugrl_env_client.envs.mujoco.camera import Camera


class BaseMuJoCoEnv(BaseEnv):
    """A batch of one MuJoCo task, with its time limit and its camera."""

    requires = ("mujoco", "imageio")
    simulators = ("mujoco", "gymnasium")
    truncates = True
    min_group_size = 8
    state_dtype: ClassVar[type[np.floating[Any]]]

    _camera: Camera | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if renders := getattr(config, self.render_flag):
            choose_gl_backend()
        else:
            do_without_gl()

        from plugrl_env_client.envs.mujoco.camera import Camera

        spare, self._batch = self._load()
        if renders:
            self._camera = Camera(spare)
        self.single_action_space = spare.action_space
        self._action_size, self._pose_size = spare.model.nu, spare.model.nq + spare.model.nv
        self._limit = (
            config.max_episode_steps or gym.spec(spare.spec.id).max_episode_steps or np.inf
        )
        self._latest = np.zeros((self.num_envs, self._batch.observation_size), self.state_dtype)
        self._elapsed = np.zeros(self.num_envs, np.int64)

    def _load(self) -> tuple[Any, Batch]:
        """A spare Gymnasium env, which gives the action space and draws, and the rows to step."""
        raise NotImplementedError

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

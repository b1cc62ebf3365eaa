"""Draws poses with Gymnasium's renderer."""

import atexit
from typing import Any

import mujoco
import numpy as np

from plugrl_env_client.envs.base_env import ImageArray
from plugrl_env_client.envs.gl_backend import free_context, make_context_current
from plugrl_env_client.envs.mujoco.batches import set_pose


class Camera:
    """One spare Gymnasium env, and so one GL context, that draws every row of a batch."""

    def __init__(self, env: Any) -> None:
        self._env = env
        # Gymnasium's default view stands still, so a robot that has learnt to run leaves it.
        # Without a camera of this name, the id is that of the default view.
        track = mujoco.mj_name2id(env.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        env.mujoco_renderer.camera_id = track
        # The default view aims at whatever it draws first, which must not be some episode's pose.
        set_pose(env, np.concatenate([env.init_qpos, env.init_qvel]))
        self._shape = env.mujoco_renderer.render("rgb_array").shape
        # A context cannot be freed once the interpreter has begun to unload modules.
        atexit.register(self.close)

    def draw(self, poses: np.ndarray) -> ImageArray:
        renderer = self._env.mujoco_renderer
        make_context_current(self._env)
        frames = np.empty((len(poses), *self._shape), np.uint8)
        for frame, pose in zip(frames, poses, strict=True):
            set_pose(self._env, pose)
            frame[:] = renderer.render("rgb_array")
        return frames

    def close(self) -> None:
        atexit.unregister(self.close)
        free_context(self._env)

"""robosuite's cameras in two halves: noting a scene is cheap, and drawing it can wait."""

import atexit
import importlib
import os
from typing import Any

import mujoco
import numpy as np

from plugrl_env_client.envs.base_env import ImageArray

_MAX_GEOMS = 1000


def new_gl_context(width: int, height: int) -> Any:
    # `mujoco.GLContext` is of the backend that was chosen when MuJoCo was first imported.
    backend = os.environ.get("MUJOCO_GL")
    module = f"mujoco.{backend}" if backend in ("egl", "osmesa") else "mujoco"
    return importlib.import_module(module).GLContext(width, height)


class Cameras:
    """Those of one simulation, with their own GL context. `sizes` has each height and width."""

    def __init__(self, model: Any, data: Any, sizes: dict[str, tuple[int, int]]) -> None:
        self._model, self._data, self._sizes = model, data, sizes
        self._scenes = {name: mujoco.MjvScene(model, _MAX_GEOMS) for name in sizes}
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # The collision shapes.

        buffer = model.vis.global_
        buffer.offheight, buffer.offwidth = np.max(
            [(buffer.offheight, buffer.offwidth), *sizes.values()], axis=0
        )
        self._gl = new_gl_context(buffer.offwidth, buffer.offheight)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        # A context cannot be freed once the interpreter has begun to unload modules.
        atexit.register(self.close)

    def note(self) -> None:
        """Keep what each camera sees now."""
        everything = mujoco.mjtCatBit.mjCAT_ALL
        for name, scene in self._scenes.items():
            self._view.fixedcamid = self._model.camera(name).id
            mujoco.mjv_updateScene(
                self._model, self._data, self._options, None, self._view, everything, scene
            )

    def draw(self) -> dict[str, ImageArray]:
        """The scenes last noted, bottom row first."""
        self._gl.make_current()
        return {name: self._draw(name) for name in self._scenes}

    def close(self) -> None:
        atexit.unregister(self.close)
        # In another simulation's context, this would free that one's buffers.
        self._gl.make_current()
        self._context.free()
        self._gl.free()

    def _draw(self, name: str) -> ImageArray:
        height, width = self._sizes[name]
        viewport, frame = mujoco.MjrRect(0, 0, width, height), np.empty((height, width, 3), "u1")
        mujoco.mjr_render(viewport, self._scenes[name], self._context)
        mujoco.mjr_readPixels(frame, None, viewport, self._context)
        return frame

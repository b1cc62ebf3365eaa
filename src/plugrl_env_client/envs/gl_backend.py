"""Sets up pygame and MuJoCo to render without a display."""

import functools
import os
import subprocess
import sys
from typing import Any

from plugrl_protocol.errors import PlugRLError

_PROBE = "import mujoco; c = mujoco.GLContext(16, 16); c.make_current(); c.free()"
_PACKAGES = {"egl": "libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0", "osmesa": "libosmesa6"}
_HEADLESS_PYGAME = {
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",  # Or ALSA complains of each sound card that it cannot find.
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Or SDL swallows SIGTERM.
}


def use_headless_pygame() -> None:
    """Set whichever of SDL's variables the user has not. Call this before pygame starts."""
    for variable, value in _HEADLESS_PYGAME.items():
        os.environ.setdefault(variable, value)


def choose_gl_backend() -> None:
    """Set `MUJOCO_GL`, unless the user has. Call this before importing MuJoCo to render."""
    if sys.platform != "linux":  # MuJoCo's default needs no display server there.
        return
    chosen = os.environ.get("MUJOCO_GL")
    if chosen and chosen not in _PACKAGES:
        return
    backends = [chosen] if chosen else list(_PACKAGES)
    for backend in backends:
        if _works(backend):
            os.environ["MUJOCO_GL"] = backend
            return
    cause = f"MUJOCO_GL={chosen} does not work" if chosen else "neither EGL nor OSMesa works"
    commands = " or ".join(f"`apt-get install {_PACKAGES[backend]}`" for backend in backends)
    raise PlugRLError(f"Cannot render: {cause}; on Debian or Ubuntu, run {commands}")


def make_context_current(env: Any) -> None:
    """Point OpenGL at `env`, if it is a `MujocoEnv` that has drawn: another may have since."""
    if viewer := _viewer(env):
        viewer.make_context_current()


def free_context(env: Any) -> None:
    """Free what `env` has drawn with, if it is a `MujocoEnv`, and leave it unable to draw."""
    if viewer := _viewer(env):
        # The renderer is let go now, as its finaliser calls OpenGL too.
        renderer, env.mujoco_renderer = env.mujoco_renderer, None
        # Left to the garbage collector, these buffers could be freed in another env's context.
        viewer.make_context_current()
        viewer.con.free()
        renderer.close()


def _viewer(env: Any) -> Any:
    return getattr(getattr(env, "mujoco_renderer", None), "viewer", None)


@functools.cache
def _works(backend: str) -> bool:
    """Try in another process, since PyOpenGL stays with the first backend that it is given."""
    variables = os.environ | {"MUJOCO_GL": backend}
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=variables, capture_output=True)
    return probe.returncode == 0

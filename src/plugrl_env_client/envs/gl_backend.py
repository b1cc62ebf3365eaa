"""Sets up pygame and MuJoCo to render without a display."""

import functools
import os
import subprocess
import sys
from typing import Any

from plugrl_protocol.errors import PlugRLError

# Without the working directory on the path, where the user's files could shadow a package.
_IMPORT = "import sys; sys.path = list(filter(None, sys.path)); import mujoco"
# GLFW without a display gives a context that only fails once it is used.
_PROBE = (
    f"{_IMPORT}; c = mujoco.GLContext(16, 16); c.make_current(); "
    "from OpenGL import GL; assert GL.glGetString(GL.GL_VERSION); c.free()"
)
_PROBE_S = 60
EGL_DEVICE = "MUJOCO_EGL_DEVICE_ID"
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


def gpu_variables(gpu: int) -> dict[str, str]:
    """For a process to render on that GPU. robosuite insists that CUDA's variable agrees."""
    return {EGL_DEVICE: str(gpu), "CUDA_VISIBLE_DEVICES": str(gpu)}


def choose_gl_backend() -> None:
    """Set `MUJOCO_GL`, unless the user has. Call this before importing MuJoCo to render."""
    if sys.platform != "linux":  # MuJoCo's default needs no display server there.
        return
    chosen = os.environ.get("MUJOCO_GL")
    # Whoever names a GPU is not served by a quiet fall back to the CPU.
    if (gpu := os.environ.get(EGL_DEVICE)) and (chosen or "egl") == "egl":
        if not _works("egl", _PROBE):
            raise PlugRLError(
                f"Cannot render: EGL does not work on GPU {gpu}; choose another, install the "
                "driver's EGL library, or set MUJOCO_GL=osmesa to render on the CPU"
            )
        chosen = "egl"
    for backend in [chosen] if chosen else _PACKAGES:
        if _works(backend, _PROBE):
            os.environ["MUJOCO_GL"] = backend
            return
    commands = [f"`apt-get install {_PACKAGES[b]}`" for b in _PACKAGES if b == chosen or not chosen]
    fixes = ["unset it"] if chosen else []
    if commands:
        fixes.append(f"on Debian or Ubuntu, run {' or '.join(commands)}")
    cause = f"MUJOCO_GL={chosen} does not work" if chosen else "neither EGL nor OSMesa works"
    raise PlugRLError(f"Cannot render: {cause}; {', or '.join(fixes)}")


def do_without_gl() -> None:
    """Call this before importing MuJoCo for states alone, since it loads `MUJOCO_GL` on import."""
    chosen = os.environ.get("MUJOCO_GL")
    if chosen and "mujoco" not in sys.modules and not _works(chosen, _IMPORT):
        os.environ["MUJOCO_GL"] = "disable"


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
def _works(backend: str, code: str) -> bool:
    """Try in another process, since PyOpenGL stays with the first backend that it is given."""
    command, variables = [sys.executable, "-c", code], os.environ | {"MUJOCO_GL": backend}
    try:
        probe = subprocess.run(command, env=variables, capture_output=True, timeout=_PROBE_S)
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0

"""Finds an OpenGL backend with which MuJoCo can render without a display."""

import functools
import os
import subprocess
import sys

from plugrl_protocol.errors import PlugRLError

_PROBE = "import mujoco; c = mujoco.GLContext(16, 16); c.make_current(); c.free()"
_PACKAGES = {"egl": "libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0", "osmesa": "libosmesa6"}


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


@functools.cache
def _works(backend: str) -> bool:
    """Try in another process, since PyOpenGL stays with the first backend that it is given."""
    variables = os.environ | {"MUJOCO_GL": backend}
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=variables, capture_output=True)
    return probe.returncode == 0

"""Imports robosuite without its warnings, its log file or its choice of an OpenGL backend."""

import importlib
import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from plugrl_protocol.common.processes import exported
from plugrl_protocol.errors import PlugRLError


def package_folder(name: str) -> Path:
    """Where an installed package is, without running any of it."""
    spec: Any = importlib.util.find_spec(name)
    return Path(spec.submodule_search_locations[0])


def import_robosuite() -> ModuleType:
    """Call this before any other import of robosuite, and after choosing the backend."""
    # It imports MuJoCo, which must see the real MUJOCO_GL.
    from plugrl_env_client.envs.mujoco.loading import log_warnings

    log_warnings()
    if "robosuite.macros" not in sys.modules:
        _preset_macros()
    try:
        # `Cameras` brings its own contexts.
        with exported({"MUJOCO_GL": "disable"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "invalid escape sequence")  # In its logo.
            return importlib.import_module("robosuite")
    except ImportError as error:
        if error.name != "cv2":
            raise
        raise PlugRLError(
            f"robosuite cannot load OpenCV ({error}); on Debian or Ubuntu, run "
            "`apt-get install libgl1 libglib2.0-0`"
        ) from error


def _preset_macros() -> None:
    """robosuite acts on its macros while it is imported, so they are loaded ahead of it."""
    # It prints three warnings unless this module exists.
    sys.modules["robosuite.macros_private"] = ModuleType("robosuite.macros_private")
    file = package_folder("robosuite") / "macros.py"
    spec: Any = importlib.util.spec_from_file_location("robosuite.macros", file)
    macros: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(macros)
    macros.MUJOCO_GPU_RENDERING = False  # Or it overwrites MUJOCO_GL, and loads EGL.
    macros.FILE_LOGGING_LEVEL = None  # Or all users of a machine share one log file.
    sys.modules["robosuite.macros"] = macros

"""Builds Gymnasium's MuJoCo envs, and sends MuJoCo's warnings to `logging`."""

import logging
from typing import Any

import gymnasium as gym
import mujoco

from plugrl_protocol.errors import PlugRLError

logger = logging.getLogger(__name__)


def log_warnings() -> None:
    """MuJoCo's own handler prints, and writes MUJOCO_LOG.TXT into the working directory."""
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_log)


def load_env(name: str) -> Any:
    """Gymnasium's `MujocoEnv` of this name, without wrappers."""
    log_warnings()
    try:
        # A spec, unlike a name, draws no warning that a later version exists.
        return gym.make(gym.spec(name)).unwrapped
    except ImportError as error:
        raise PlugRLError(f"Cannot build {name}: {' '.join(str(error).split())}") from error


def _log(message: str) -> None:
    # Gymnasium's half_cheetah.xml has this deprecated attribute, which no user can help.
    level = logging.DEBUG if "settotalmass" in message else logging.WARNING
    logger.log(level, "MuJoCo: %s", message)

"""Builds Gymnasium envs by id, draws and closes them, and says in one line why it cannot."""

import contextlib
import importlib.util
import logging
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import ImageArray
from plugrl_env_client.envs.gl_backend import (
    choose_gl_backend,
    do_without_gl,
    free_context,
    make_context_current,
    use_headless_pygame,
)
from plugrl_protocol.errors import PlugRLError

logger = logging.getLogger(__name__)

_COLOUR = re.compile(r"\x1b\[\d+m")


def build_envs(name: str, kwargs: dict[str, Any], count: int) -> list[gym.Env]:
    if "render_mode" not in kwargs and importlib.util.find_spec("mujoco") is not None:
        do_without_gl()
    # Warnings are held back, or they would come once for each env, or bury an error.
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as on_failure:
        envs = []
        for _ in range(count):
            envs.append(_build(name, kwargs))
            on_failure.callback(close_env, envs[-1])
        on_failure.pop_all()
    for message in dict.fromkeys(_one_line(warning.message) for warning in caught):
        logger.warning("%s: %s", name, message.removeprefix("WARN: "))
    return envs


def trial_frame(name: str, kwargs: dict[str, Any]) -> ImageArray | str:
    """A frame from an env built just to try `render_mode="rgb_array"`, or why there is none."""
    # MuJoCo takes its backend on import, before anyone can know whether this env uses it.
    gl_error = _try_gl_backend()
    try:
        with warnings.catch_warnings(record=True), contextlib.ExitStack() as stack:
            env = _build(name, kwargs)
            stack.callback(close_env, env)
            if gl_error and hasattr(env.unwrapped, "mujoco_renderer"):
                return gl_error
            env.reset(seed=0)
            return draw(env)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, PlugRLError) else None
        return _explain(cause or error)


def draw(env: gym.Env) -> ImageArray:
    make_context_current(env.unwrapped)
    frame = np.asarray(env.render())
    if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
        raise PlugRLError("render() gives no uint8 image")
    return np.atleast_3d(frame)


def close_env(env: gym.Env) -> None:
    free_context(env.unwrapped)
    env.close()


def _build(name: str, kwargs: dict[str, Any]) -> gym.Env:
    if kwargs.get("render_mode") != "human":
        use_headless_pygame()  # Some envs start pygame whether or not they render.
    if ":" in name and (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # Last, so that a stray file cannot hide an installed package.
    try:
        return gym.make(name, **{"disable_env_checker": True} | kwargs)
    except gym.error.UnregisteredEnv as error:
        hint = "" if ":" in name else f" If a package registers it, use --env.name MODULE:{name}"
        raise PlugRLError(f"Unknown Gymnasium id {name!r}. {_one_line(error)}{hint}") from error
    except Exception as error:  # An env may refuse its arguments with any exception.
        logger.debug("Building %s failed:\n%s", name, traceback.format_exc())
        raise PlugRLError(f"Cannot build {name}: {_explain(error)}") from error


def _try_gl_backend() -> str | None:
    if importlib.util.find_spec("mujoco") is not None:
        try:
            choose_gl_backend()
        except PlugRLError as error:
            return str(error).removeprefix("Cannot render: ")
    return None


def _explain(error: BaseException) -> str:
    if not str(error):
        return f"{type(error).__name__}; --log-level debug shows where"
    is_worded = isinstance(error, PlugRLError | gym.error.Error | ImportError)
    return _one_line(error if is_worded else f"{type(error).__name__}: {error}")


def _one_line(message: object) -> str:
    return " ".join(_COLOUR.sub("", str(message)).split())

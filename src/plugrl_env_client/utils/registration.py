"""The registry of env families, which also enters them in Gymnasium's."""

# Importing `envs` loads the plugins, which import this module, so it comes only at call time.
from __future__ import annotations

import copy
import importlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import gymnasium as gym

from plugrl_protocol.common.plugins import file_of
from plugrl_protocol.errors import PlugRLError, missing_extra

if TYPE_CHECKING:
    from plugrl_env_client.envs.base_env import BaseEnv

_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class Family:
    uid: str
    env_class: type[BaseEnv]
    max_episode_steps: int | None
    success_threshold: float | None
    constructor_kwargs: dict[str, Any]
    module: str
    """The one that registered it."""
    by_import: bool = True
    """False if a function did, which importing the module need not call."""

    @property
    def config_class(self) -> type:
        from plugrl_env_client.envs.base_env import BaseEnvConfig

        return _CONFIGS.get(self.uid.lower(), BaseEnvConfig)

    @property
    def file(self) -> Path | None:
        return file_of(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker registers the family anew, by importing its module.
        if not self.by_import:
            raise pickle.PicklingError(f"{self.uid} is registered by a function")
        return _registered, (self.uid, self.module)

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith("plugrl_env_client.")

    def missing(self) -> str | None:
        """What must be installed before the env can be built, if anything."""
        return missing_extra(self.env_class.extra, self.env_class.requires)

    def build(
        self, config: Any = None, max_episode_steps: int | None = None, **kwargs: Any
    ) -> gym.vector.VectorEnv:
        from plugrl_env_client.utils.time_limit import TimeLimit

        config = self.config_class() if config is None else copy.copy(config)
        limits = (max_episode_steps, config.max_episode_steps, self.max_episode_steps)
        config.max_episode_steps = limit = next((n for n in limits if n is not None), None)
        if limit is not None and limit < 1:
            raise PlugRLError(f"max-episode-steps must be at least 1, not {limit}")
        env = self.env_class(config=config, **self.constructor_kwargs | kwargs)
        if not isinstance(getattr(env, "single_action_space", None), gym.Space):
            raise PlugRLError(
                f"{self.uid} has no action space: it must set single_action_space to a Gymnasium "
                "space, such as Box or Discrete, when it is built"
            )
        if getattr(env, "num_envs", None) != kwargs.get("num_envs", 1):
            raise PlugRLError(f"{self.uid} must pass num_envs on to BaseEnv.__init__")
        return env if limit is None or env.truncates else TimeLimit(env, limit)


FAMILIES: dict[str, Family] = {}
"""By id in lower case."""
_CONFIGS: dict[str, type] = {}


def _registered(uid: str, module: str) -> Family:
    name = importlib.import_module(module).__name__
    if (family := FAMILIES.get(uid.lower())) is None or family.module != name:
        raise pickle.UnpicklingError(f"importing {module} does not register {uid}")
    return family


def enter(family: Family) -> Family:
    """Register it, in place of any other of its id."""
    if known := FAMILIES.get(family.uid.lower()):
        gym.registry.pop(known.uid, None)
    # A lambda, because Gymnasium deep-copies its specs and would copy a method's object.
    gym.register(family.uid, vector_entry_point=lambda **kwargs: family.build(**kwargs))
    FAMILIES[family.uid.lower()] = family
    return family


def register_env_config(uid: str) -> Callable[[_Class], _Class]:
    """Make a dataclass the config of `uid`. Its fields become the `--env.*` flags."""

    def register(config_class: _Class) -> _Class:
        _CONFIGS[uid.lower()] = config_class
        return config_class

    return register


def register_env(
    uid: str,
    max_episode_steps: int | None = None,
    best_reward_threshold_for_success: float | None = None,
    override: bool = False,
    **constructor_kwargs: Any,
) -> Callable[[_Class], _Class]:
    """Register a `BaseEnv` subclass as the vector entry point of `uid`."""

    caller = sys._getframe(1)
    origin = caller.f_globals["__name__"], caller.f_code.co_name == "<module>"

    def register(env_class: _Class) -> _Class:
        threshold = best_reward_threshold_for_success
        family = Family(uid, env_class, max_episode_steps, threshold, constructor_kwargs, *origin)
        if known := FAMILIES.get(uid.lower()):
            # A plugin that is also run as a script registers twice, from one file.
            is_again = (known.file, known.env_class.__name__) == (family.file, env_class.__name__)
            if not (override or is_again):
                raise PlugRLError(
                    f"{uid} is already registered by {known.module}; "
                    "choose another id or pass override=True"
                )
        enter(family)
        return env_class

    return register

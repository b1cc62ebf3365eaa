"""The commands that join both sides, and the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plugrl.policies import load_policy
    from plugrl.remote import RemoteVectorEnv
    from plugrl.rollouts import rollout

_HOMES = {"rollout": "rollouts", "load_policy": "policies", "RemoteVectorEnv": "remote"}
__all__ = ["RemoteVectorEnv", "load_policy", "rollout"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """On first use, so that a command imports only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'plugrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"plugrl.{_HOMES[name]}"), name)

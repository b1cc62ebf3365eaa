"""Gym's -v2 locomotion tasks as D4RL wraps them, by how they differ from Gymnasium's v5."""

import json
from dataclasses import replace
from importlib import resources
from typing import Any

import mujoco
import numpy as np

from plugrl_env_client.envs.mujoco.physics import Fields
from plugrl_env_client.envs.mujoco.tasks import TASKS, Task, squared_length
from plugrl_protocol.errors import PlugRLError


def _ant_senses(fields: Fields) -> list[np.ndarray]:
    # Under MuJoCo 2.1, Gym never computed the contact forces that it observed and charged for.
    return [fields["qvel"], np.zeros((len(fields["qvel"]), 84))]


def _clipped_effort(actions: np.ndarray) -> np.ndarray:
    # The motors clip by themselves. Gym sums in the action space's type, which shows at 1e-8.
    return squared_length(actions.clip(-1, 1).astype(np.float32)).astype(np.float64)


def _v2(name: str, **changes: Any) -> Task:
    return replace(TASKS[name], pays_for_fall=True, effort=_clipped_effort, **changes)


V2_TASKS = {
    "hopper": _v2("Hopper-v5"),
    "halfcheetah": _v2("HalfCheetah-v5"),
    "walker2d": _v2("Walker2d-v5"),
    "ant": _v2("Ant-v5", sense=_ant_senses, derived=("xpos",), contact_cost=None),
}


def restore_inertias(model: mujoco.MjModel, robot: str) -> None:
    """Give a v4 model the masses and inertias that MuJoCo 2.1.0 compiled for gym 0.23.1."""
    if tuple(map(int, mujoco.__version__.split(".")[:2])) >= (3, 8):
        raise PlugRLError(
            f"MuJoCo {mujoco.__version__} does not reproduce D4RL's physics; "
            "run `uv sync --extra d4rl` to install a version that does"
        )
    recorded = json.loads((resources.files(__package__) / "v2_inertia.json").read_bytes())
    for field, values in recorded[robot].items():
        getattr(model, field)[:] = values
    mujoco.mj_setConst(model, mujoco.MjData(model))

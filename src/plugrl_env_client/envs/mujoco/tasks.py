"""Gymnasium's v5 locomotion tasks, as functions of whole batches of MuJoCo's fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_env_client.envs.mujoco.physics import Fields


def _root(fields: Fields, model: Any) -> np.ndarray:
    return fields["qpos"][:, :2]


def _torso(fields: Fields, model: Any) -> np.ndarray:
    return fields["xpos"][:, 1, :2]


def _centre_of_mass(fields: Fields, model: Any) -> np.ndarray:
    # Not a matrix product, whose rounding would depend on the size of the batch.
    moments = fields["xipos"][:, :, :2] * model.body_mass[:, None]
    return moments.sum(1) / model.body_mass.sum()


def squared_length(actions: np.ndarray) -> np.ndarray:
    return np.add.reduce(np.square(actions), 1)


@dataclass(frozen=True)
class Task:
    """Run along x. A step pays for speed and for health, and charges for control and contact."""

    axes: int
    """The horizontal axes on which the robot moves. They lead `qpos`, and are not observed."""
    sense: Callable[[Fields], list[np.ndarray]]
    """What an observation has after the rest of `qpos`."""
    control_cost: float
    start_spread: float
    """How far a first `qpos` and `qvel` are from the model's."""
    normal_start_speeds: bool = False
    """Whether the first `qvel` is normal, not uniform."""
    derived: tuple[str, ...] = ()
    """The fields that the task reads besides `qpos` and `qvel`."""
    locate: Callable[[Fields, Any], np.ndarray] = _root
    """The point whose speed counts, given the fields and the model."""
    speed_reward: float = 1.0
    effort: Callable[[np.ndarray], np.ndarray] = squared_length
    """What `control_cost` is charged on, given the actions."""
    healthy: Callable[[Fields], np.ndarray] | None = None
    """Where this is false, the episode terminates."""
    healthy_reward: float = 1.0
    pays_for_fall: bool = False
    """Whether the step that terminates also earns `healthy_reward`."""
    contact_cost: Callable[[Fields], np.ndarray] | None = None
    reports_height: bool = False
    """Whether `info` has `z_distance_from_origin`."""


def _within(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (low < values) & (values < high)


def _speeds(fields: Fields) -> list[np.ndarray]:
    return [fields["qvel"]]


def _clipped_speeds(fields: Fields) -> list[np.ndarray]:
    return [fields["qvel"].clip(-10, 10)]


def _bodies(field: np.ndarray) -> np.ndarray:
    """A field's numbers for every body but the world, side by side."""
    count, bodies, size = field.shape
    return field[:, 1:].reshape(count, (bodies - 1) * size)


def _hopper_is_healthy(fields: Fields) -> np.ndarray:
    qpos = fields["qpos"]
    calm = (abs(qpos[:, 2:]) < 100).all(1) & (abs(fields["qvel"]) < 100).all(1)
    return calm & _within(qpos[:, 1], 0.7, np.inf) & (abs(qpos[:, 2]) < 0.2)


def _walker_is_healthy(fields: Fields) -> np.ndarray:
    return _within(fields["qpos"][:, 1], 0.8, 2.0) & (abs(fields["qpos"][:, 2]) < 1)


def _ant_is_healthy(fields: Fields) -> np.ndarray:
    qpos = fields["qpos"]
    finite = np.isfinite(qpos).all(1) & np.isfinite(fields["qvel"]).all(1)
    return finite & (qpos[:, 2] >= 0.2) & (qpos[:, 2] <= 1.0)


def _ant_senses(fields: Fields) -> list[np.ndarray]:
    return [fields["qvel"], _bodies(fields["cfrc_ext"]).clip(-1, 1)]


def _ant_contact_cost(fields: Fields) -> np.ndarray:
    return 5e-4 * np.square(fields["cfrc_ext"].clip(-1, 1)).sum((1, 2))


def _humanoid_is_healthy(fields: Fields) -> np.ndarray:
    return _within(fields["qpos"][:, 2], 1.0, 2.0)


def _humanoid_senses(fields: Fields) -> list[np.ndarray]:
    inertias, speeds, forces = (_bodies(fields[name]) for name in ("cinert", "cvel", "cfrc_ext"))
    return [fields["qvel"], inertias, speeds, fields["qfrc_actuator"][:, 6:], forces]


def _humanoid_contact_cost(fields: Fields) -> np.ndarray:
    return np.minimum(5e-7 * np.square(fields["cfrc_ext"]).sum((1, 2)), 10.0)


def _planar_walker(healthy: Callable[[Fields], np.ndarray]) -> Task:
    return Task(
        axes=1,
        sense=_clipped_speeds,
        control_cost=1e-3,
        start_spread=5e-3,
        healthy=healthy,
        reports_height=True,
    )


TASKS = {
    "HalfCheetah-v5": Task(
        axes=1, sense=_speeds, control_cost=0.1, start_spread=0.1, normal_start_speeds=True
    ),
    "Hopper-v5": _planar_walker(_hopper_is_healthy),
    "Walker2d-v5": _planar_walker(_walker_is_healthy),
    "Swimmer-v5": Task(axes=2, sense=_speeds, control_cost=1e-4, start_spread=0.1),
    "Ant-v5": Task(
        axes=2,
        sense=_ant_senses,
        control_cost=0.5,
        start_spread=0.1,
        normal_start_speeds=True,
        derived=("xpos", "cfrc_ext"),
        locate=_torso,
        healthy=_ant_is_healthy,
        contact_cost=_ant_contact_cost,
    ),
    "Humanoid-v5": Task(
        axes=2,
        sense=_humanoid_senses,
        control_cost=0.1,
        start_spread=0.01,
        derived=("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext"),
        locate=_centre_of_mass,
        speed_reward=1.25,
        healthy=_humanoid_is_healthy,
        healthy_reward=5.0,
        contact_cost=_humanoid_contact_cost,
    ),
}

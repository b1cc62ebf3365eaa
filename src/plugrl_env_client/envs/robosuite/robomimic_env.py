"""robomimic's four simulated tasks, on robosuite alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from plugrl_env_client.envs.base_env import BaseEnvConfig, IndexArray
from plugrl_env_client.envs.gl_backend import choose_gl_backend, do_without_gl
from plugrl_env_client.envs.robosuite.batch import Readings, RobosuiteBatch
from plugrl_env_client.envs.robosuite.importing import import_robosuite
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least
from plugrl_protocol.errors import PlugRLError, unknown_name

_WRIST_SIZE = 96, 96
_ARM_STATES = {
    "eef_pos": 3,
    "eef_quat": 4,
    "gripper_qpos": 2,
    "gripper_qvel": 2,
    "joint_pos_cos": 7,
    "joint_pos_sin": 7,
    "joint_vel": 7,
}


@dataclass(frozen=True)
class Task:
    env_name: str
    object_size: int
    horizon: int = 400
    arms: int = 1
    layout: str = "default"

    @property
    def state_sizes(self) -> dict[str, int]:
        arms = {f"robot{i}_{key}": n for i in range(self.arms) for key, n in _ARM_STATES.items()}
        return arms | {"object": self.object_size}


TASKS = {
    name + suffix: task
    for name, task in {
        "lift": Task("Lift", 10),
        "can": Task("PickPlaceCan", 14),
        "square": Task("NutAssemblySquare", 14),
        "transport": Task("TwoArmTransport", 41, 700, 2, "single-arm-opposed"),
    }.items()
    for suffix in ("", "-img")
}


@register_env_config("robomimic-v1")
@dataclass
class RobomimicConfig(BaseEnvConfig):
    name: str = "can-img"
    """lift, can, square or transport. With -img after it, each wrist camera is added."""
    horizon: int | None = None
    """Steps until an episode is truncated. Unset: 400, or 700 for transport."""
    terminate_on_success: bool = True
    """End an episode at its first success."""
    low_dim_keys: tuple[str, ...] | None = None
    """The states to observe, such as robot0_eef_pos and object. Unset: all of them."""
    agentview_image_size: tuple[int, int] = (256, 256)
    """Height and width of the image `agentview`."""
    render: bool = True
    """Add the cameras' images to observations."""

    def __post_init__(self) -> None:
        if self.name not in TASKS:
            raise unknown_name("robomimic-v1 task", self.name, TASKS)
        for key in self.low_dim_keys or ():
            if key not in (known := TASKS[self.name].state_sizes):
                raise unknown_name(f"{self.name} state", key, known)
        require_at_least(1, self, "horizon", prefix="env.")
        if (side := min(self.agentview_image_size)) < 1:
            raise PlugRLError(f"--env.agentview-image-size must be at least 1, not {side}")


@register_env("robomimic-v1")
class RobomimicEnv(RobosuiteBatch):
    """robomimic's Lift, Can, Square and Transport, with Panda arms in robosuite."""

    extra = "robomimic"
    requires = ("robosuite", "mujoco")
    simulators = ("robosuite", "mujoco")

    def __init__(self, config: RobomimicConfig | None = None, *args: Any, **kwargs: Any) -> None:
        config = config or RobomimicConfig()
        super().__init__(config, *args, **kwargs)
        task = TASKS[config.name]
        cameras = {}
        if config.render:
            choose_gl_backend()
            cameras["agentview"] = config.agentview_image_size
            if config.name.endswith("-img"):
                cameras |= {f"robot{i}_eye_in_hand": _WRIST_SIZE for i in range(task.arms)}
        else:
            do_without_gl()
        robosuite = import_robosuite()
        self._make = partial(
            robosuite.make,
            task.env_name,
            robots=["Panda"] * task.arms,
            env_configuration=task.layout,
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
        )
        sizes = task.state_sizes
        if config.low_dim_keys is not None:
            sizes = {key: sizes[key] for key in config.low_dim_keys}
        horizon = config.horizon or task.horizon
        self._declare(7 * task.arms, sizes, cameras, horizon, config.terminate_on_success)

    def _start(self, row: int, episode_id: int, seed: int) -> Readings:
        from plugrl_env_client.envs.robosuite.simulation import Simulation

        if row not in self._simulations:
            self._simulations[row] = Simulation(self._make, self._image_sizes)
        return self._simulations[row].reset(seed)

    def _states_from(self, readings: Readings) -> Readings:
        return {key: readings["object-state" if key == "object" else key] for key in self._states}

    def _images_from(self, frames: Readings) -> Readings:
        return {key: frame[::-1] for key, frame in frames.items()}

    def _text(self, rows: IndexArray) -> str:
        return self.config.name

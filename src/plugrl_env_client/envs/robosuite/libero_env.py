"""LIBERO's five suites, under the protocol of its published results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plugrl_env_client.envs.base_env import BaseEnvConfig, IndexArray
from plugrl_env_client.envs.gl_backend import choose_gl_backend
from plugrl_env_client.envs.robosuite.batch import Readings, RobosuiteBatch
from plugrl_env_client.envs.robosuite.libero_files import (
    Task,
    find_assets,
    import_libero,
    suite_tasks,
)
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least, require_between
from plugrl_protocol.errors import unknown_name


class Suite(NamedTuple):
    tasks: int
    limit: int


SUITES = {
    "libero_spatial": Suite(10, 220),
    "libero_object": Suite(10, 280),
    "libero_goal": Suite(10, 300),
    "libero_10": Suite(10, 520),
    "libero_90": Suite(90, 400),
}
_CAMERAS = {"base": "agentview", "wrist": "robot0_eye_in_hand"}
_DRAWN_SIZE = 256, 256
_WAIT = np.array([0, 0, 0, 0, 0, 0, -1.0])


@register_env_config("libero-v1")
@dataclass
class LiberoConfig(BaseEnvConfig):
    task_suite_name: str = "libero_spatial"
    """libero_spatial, libero_object, libero_goal, libero_10 or libero_90."""
    task_id: int | None = None
    """Play only this task, counted from 0. Unset: episodes take the suite's tasks in turn."""
    num_steps_wait: int = 10
    """Steps for the objects to settle before an episode starts."""
    resize_size: int = 224
    """Height and width of the images."""
    seed: int | None = None
    """Place the fixtures, such as cabinets, from this seed. Unset: from each episode's own."""
    randomize_initial_state: bool = False
    """Draw one of the task's stored starts from the episode's seed, not each in turn."""
    assets_dir: Path | None = None
    """A folder with LIBERO's meshes. Unset: they are downloaded from the Hugging Face Hub."""

    def __post_init__(self) -> None:
        if self.task_suite_name not in SUITES:
            raise unknown_name("libero-v1 suite", self.task_suite_name, SUITES)
        require_between(0, SUITES[self.task_suite_name].tasks - 1, self, "task_id", prefix="env.")
        require_at_least(0, self, "num_steps_wait", prefix="env.")
        require_at_least(1, self, "resize_size", prefix="env.")
        require_between(0, 2**32 - 1, self, "seed", prefix="env.")


@register_env("libero-v1")
class LiberoEnv(RobosuiteBatch):
    """LIBERO's 130 manipulation tasks, each with an instruction and 50 stored starts."""

    extra = "libero"
    requires = ("libero", "robosuite", "mujoco", "huggingface_hub")
    simulators = ("hf-libero", "robosuite", "mujoco")

    def __init__(self, config: LiberoConfig | None = None, *args: Any, **kwargs: Any) -> None:
        config = config or LiberoConfig()
        super().__init__(config, *args, **kwargs)
        assets = find_assets(config.assets_dir)
        choose_gl_backend()
        self._libero = import_libero(assets)
        tasks = suite_tasks(config.task_suite_name)
        self._tasks = tasks if config.task_id is None else [tasks[config.task_id]]
        self.task_period = len(self._tasks)
        self._names = np.array([task.name for task in self._tasks])
        self._instructions = np.array([task.instruction for task in self._tasks])
        self._task_of = np.zeros(self.num_envs, np.int64)
        self._start_of = np.zeros(self.num_envs, np.int64)
        images = dict.fromkeys(_CAMERAS, (config.resize_size, config.resize_size))
        self._declare(len(_WAIT), {"eef": 8}, images, SUITES[config.task_suite_name].limit)

    def _start(self, row: int, episode_id: int, seed: int) -> Readings:
        trial, index = divmod(episode_id, self.task_period)
        if row in self._simulations and self._task_of[row] != index:
            self._simulations.pop(row).close()
        if row not in self._simulations:
            self._build(row, self._tasks[index])
        starts = self._tasks[index].stored_starts()
        if self.config.randomize_initial_state:
            trial = int(np.random.default_rng(seed).integers(len(starts)))
        self._task_of[row], self._start_of[row] = index, trial % len(starts)

        simulation = self._simulations[row]
        simulation.reset(seed if self.config.seed is None else self.config.seed)
        env = simulation.env
        env.sim.set_state_from_flattened(starts[self._start_of[row]])
        env.sim.forward()
        env._post_process()  # Lights a stove that starts on.
        readings = env._get_observations(force_update=True)
        for _ in range(self.config.num_steps_wait):
            readings, _, _ = simulation.step(_WAIT)
        return readings

    def _build(self, row: int, task: Task) -> None:
        from plugrl_env_client.envs.robosuite.simulation import Simulation

        def make(**settings: Any) -> Any:
            env = self._libero.ControlEnv(str(task.file), **settings).env
            # LIBERO's hard reset adds these again each time. With two sets, every reset here
            # draws the numbers that the first one does there.
            env.object_property_initializers *= 2
            return env

        self._simulations[row] = Simulation(make, dict.fromkeys(_CAMERAS.values(), _DRAWN_SIZE))

    def _states_from(self, readings: Readings) -> Readings:
        from robosuite.utils.transform_utils import quat2axisangle

        turn = quat2axisangle(readings["robot0_eef_quat"].copy())
        parts = readings["robot0_eef_pos"], turn, readings["robot0_gripper_qpos"]
        return {"eef": np.concatenate(parts)}

    def _images_from(self, frames: Readings) -> Readings:
        from PIL import Image  # Every command imports every family.

        images = {}
        for key, camera in _CAMERAS.items():
            turned = Image.fromarray(frames[camera][::-1, ::-1])
            # Both sizes are square, so there is nothing to pad.
            resized = turned.resize(self._image_sizes[key], Image.Resampling.BILINEAR)
            images[key] = np.asarray(resized)
        return images

    def _text(self, rows: IndexArray) -> np.ndarray:
        return self._instructions[self._task_of[rows]]

    def _info(self, rows: IndexArray) -> dict[str, Any]:
        tasks = self._task_of[rows]
        return {
            "task": self._names[tasks],
            "task_id": tasks + (self.config.task_id or 0),
            "stored_start": self._start_of[rows],
        }

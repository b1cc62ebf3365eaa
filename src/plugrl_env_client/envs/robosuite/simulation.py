"""One robosuite env, whose episodes depend on their seed alone. Import robosuite first."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from robosuite.utils.errors import RandomizationError
from robosuite.utils.observables import Observable, sensor

from plugrl_env_client.envs.base_env import ImageArray
from plugrl_env_client.envs.robosuite.cameras import Cameras

_SETTINGS = {
    "control_freq": 20,
    "ignore_done": True,
    "hard_reset": False,
    "use_camera_obs": False,
    "has_offscreen_renderer": False,
}
# Tasks write to these parts of the model, and only a hard reset would undo that.
_EDITED = ("body_pos", "body_quat", "site_rgba")


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Lend NumPy's global generator to robosuite, which draws from it to build and to reset."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


class Simulation:
    """`make` builds the env from robosuite's keyword arguments."""

    def __init__(self, make: Callable[..., Any], cameras: dict[str, tuple[int, int]]) -> None:
        with _seeded(0):  # Some objects' sizes are drawn here, and must suit any episode.
            self.env = env = make(**_SETTINGS)
        model, data = env.sim.model._model, env.sim.data._data
        self._as_built = {name: getattr(model, name).copy() for name in _EDITED}
        self._cameras = Cameras(model, data, cameras) if cameras else None
        if self._cameras:
            env.add_observable(_shutter(self._cameras, env.control_freq))

    def reset(self, seed: int) -> dict[str, np.ndarray]:
        for name, values in self._as_built.items():
            getattr(self.env.sim.model, name)[:] = values
        for robot in self.env.robots:  # robosuite 1.4.0 keeps the last episode's grip.
            robot.gripper.current_action = np.zeros(robot.gripper.dof)
        with _seeded(seed):
            while True:
                with contextlib.suppress(RandomizationError):  # The objects did not fit.
                    return self.env.reset()

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool]:
        """robosuite's observation, the reward, and whether the task is done."""
        readings, reward, _, _ = self.env.step(action)
        return readings, reward, bool(self.env._check_success())

    def draw(self) -> dict[str, ImageArray]:
        return self._cameras.draw() if self._cameras else {}

    def close(self) -> None:
        if self._cameras:
            self._cameras.close()
        # An env is full of cycles, and its memory should be free before the next is built.
        del self.env, self._cameras
        gc.collect()


def _shutter(cameras: Cameras, rate: int) -> Observable:
    """Notes the scenes just when robosuite would draw them.

    That need not be when a step ends: in LIBERO it is a substep earlier, before a stove lights up.
    """

    @sensor(modality="shutter")
    def note(_: dict[str, Any]) -> float:
        cameras.note()
        return 0.0

    return Observable("shutter", note, sampling_rate=rate, active=False)

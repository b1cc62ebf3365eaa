"""The locomotion tasks on which D4RL's datasets were recorded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from plugrl_env_client.envs.base_env import BaseEnvConfig
from plugrl_env_client.envs.mujoco.base import BaseMuJoCoEnv
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.errors import unknown_name

if TYPE_CHECKING:
    from plugrl_env_client.envs.mujoco.batches import Batch


class _Robot(NamedTuple):
    gymnasium_id: str
    """The task with the same model file."""
    reference_returns: tuple[float, float]
    """D4RL's, of a random and of an expert policy."""


_ROBOTS = {
    "hopper": _Robot("Hopper-v4", (-20.272305, 3234.3)),
    "halfcheetah": _Robot("HalfCheetah-v4", (-280.178953, 12135.0)),
    "walker2d": _Robot("Walker2d-v4", (1.629008, 4592.3)),
    "ant": _Robot("Ant-v4", (-325.6, 3879.7)),
}
_V0 = "random", "medium", "expert", "medium-replay", "medium-expert"
_DATASETS = {"v0": _V0, "v1": (*_V0, "full-replay"), "v2": (*_V0, "full-replay")}

NAMES = {
    f"{robot}-{dataset}-{version}": robot
    for robot in _ROBOTS
    for version, datasets in _DATASETS.items()
    for dataset in datasets
} | {"ant-random-expert-v0": "ant"}
"""The robot of each dataset, which alone decides the task."""


def _also_env_name() -> Any:
    import tyro  # Only once flags are read, which workers never do.

    return tyro.conf.arg(aliases=["--env.env-name"])


@register_env_config("d4rl-v1")
@dataclass
class D4RLConfig(BaseEnvConfig):
    name: "Annotated[str, _also_env_name()]" = "hopper-medium-v2"
    """A dataset of hopper, halfcheetah, walker2d or ant, such as walker2d-medium-replay-v2."""
    use_image: bool = False
    """Add the image `env` to observations."""

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise unknown_name("d4rl-v1 task", self.name, NAMES)


@register_env("d4rl-v1")
class D4RLEnv(BaseMuJoCoEnv):
    """D4RL's Hopper, HalfCheetah, Walker2d and Ant, with normalised scores."""

    extra = "d4rl"
    is_trusted = True
    render_flag = "use_image"
    state_dtype = np.float64

    def __init__(self, config: D4RLConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or D4RLConfig(), *args, **kwargs)
        self.reference_returns = _ROBOTS[NAMES[self.config.name]].reference_returns

    def _load(self) -> tuple[Any, "Batch"]:
        from plugrl_env_client.envs.mujoco.batches import ArrayBatch
        from plugrl_env_client.envs.mujoco.floor_contacts import with_floor_pairs
        from plugrl_env_client.envs.mujoco.loading import load_env
        from plugrl_env_client.envs.mujoco.v2_tasks import V2_TASKS, restore_inertias

        robot = NAMES[self.config.name]
        spare = load_env(_ROBOTS[robot].gymnasium_id)
        model = with_floor_pairs(spare.model, spare.fullpath)
        restore_inertias(model, robot)  # Only now, since the line above compiles the model anew.
        return spare, ArrayBatch(V2_TASKS[robot], model, spare.frame_skip, self.num_envs)

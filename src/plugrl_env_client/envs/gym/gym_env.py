"""Any Gymnasium env, by its id."""

import atexit
import json
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.gym.actions import ActionMap
from plugrl_env_client.envs.gym.building import build_envs, close_env, draw, trial_frame
from plugrl_env_client.envs.gym.observations import RENDERED, ObservationMap
from plugrl_env_client.envs.inputs import checked_rows
from plugrl_env_client.envs.plain_envs import PlainEnvs
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.errors import PlugRLError

logger = logging.getLogger(__name__)

_RGB = {"render_mode": "rgb_array"}


@register_env_config("gym-v1")
@dataclass
class GymConfig(BaseEnvConfig):
    name: str = "CartPole-v1"
    """A Gymnasium id. MODULE:ID first imports the module that registers it."""
    kwargs: str = "{}"
    """Keyword arguments for the env, as a JSON object."""
    render: bool = False
    """Add the image `env` to observations."""

    def __post_init__(self) -> None:
        self.make_kwargs()

    def make_kwargs(self) -> dict[str, Any]:
        """The arguments for `gymnasium.make`."""
        rule = """--env.kwargs must be a JSON object, such as '{"is_slippery": false}'"""
        try:
            kwargs = json.loads(self.kwargs)
        except json.JSONDecodeError as error:
            raise PlugRLError(f"{rule}, not {self.kwargs!r}: {error}") from None
        if not isinstance(kwargs, dict):
            raise PlugRLError(f"{rule}, not {self.kwargs!r}")
        if self.max_episode_steps is not None:
            kwargs["max_episode_steps"] = self.max_episode_steps
        return kwargs


@register_env("gym-v1")
class GymEnv(BaseEnv):
    """Any Gymnasium env by its id, those of other packages included."""

    simulators = ("gymnasium",)
    truncates = True

    _frame_shape: tuple[int, ...] | None = None

    def __init__(self, config: GymConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or GymConfig(), *args, **kwargs)
        name, make_kwargs = self.config.name, self.config.make_kwargs()
        trial = trial_frame(name, make_kwargs | _RGB) if self.config.render else None
        if isinstance(trial, np.ndarray):
            self._frame_shape = trial.shape
            make_kwargs |= _RGB
        self._plain = PlainEnvs(build_envs(name, make_kwargs, self.num_envs))
        # A GL context cannot be freed once the interpreter has begun to unload modules.
        atexit.register(self.close)
        try:
            self._observations = ObservationMap(self._plain.envs[0].observation_space, name)
            self._actions = ActionMap(self._plain.envs[0].action_space, name)
            if isinstance(trial, str):
                if not self._observations.images:
                    raise PlugRLError(f"{name} has no images, and cannot render: {trial}")
                logger.info("%s has only its observed images; it cannot render: %s", name, trial)
        except PlugRLError:
            self.close()
            raise
        self.single_action_space = self._actions.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._plain.reset(*self.starting_rows(seed, options))
        return self._observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        rows = checked_rows(rows, self.num_envs)
        each = self._actions(actions, len(rows))
        rewards, terminated, truncated, info = self._plain.step(rows, each)
        if "success" not in info:
            for mask in ("", "_"):
                if f"{mask}is_success" in info:
                    info[f"{mask}success"] = info[f"{mask}is_success"]
        return self._observe(rows), rewards, terminated, truncated, info

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        if self._frame_shape is None:
            return {}
        rows = checked_rows(rows, self.num_envs)
        frames = np.empty((len(rows), *self._frame_shape), np.uint8)
        for frame, row in zip(frames, rows.tolist(), strict=True):
            frame[:] = draw(self._plain.envs[row])
        return {RENDERED: frames}

    def close_extras(self, **kwargs: Any) -> None:
        atexit.unregister(self.close)
        for env in self._plain.envs:
            close_env(env)

    def _observe(self, rows: IndexArray) -> Observation:
        observation = self._observations([self._plain.observations[row] for row in rows.tolist()])
        observation.images |= self.images(rows)
        return observation

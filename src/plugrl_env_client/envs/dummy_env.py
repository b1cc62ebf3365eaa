"""Random observations of a robot's size, for trying a connection."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least, require_fraction
from plugrl_protocol.seeds import KEY_STRIDE, mix, start_noise

_OFFSETS = 2**16


@register_env_config("dummy-v1")
@dataclass
class DummyConfig(BaseEnvConfig):
    img_width: int = 224
    """Width of the `base` image. `wrist` has half of it."""
    img_height: int = 224
    """Height of the `base` image. `wrist` has half of it."""
    action_dim: int = 7
    """Numbers in an action."""
    state_dim: int = 10
    """Numbers in `robot_state`. `joint_angles` has half as many."""
    text: str = "do something"
    """The instruction in every observation."""
    terminated_prob: float = 0.01
    """Chance that a step ends the episode."""

    def __post_init__(self) -> None:
        require_at_least(2, self, "img_width", "img_height", prefix="env.")
        require_at_least(1, self, "action_dim", "state_dim", prefix="env.")
        require_fraction(self, "terminated_prob", prefix="env.")


@register_env("dummy-v1")
class DummyEnv(BaseEnv):
    """Random images, states and rewards, for trying a connection."""

    is_trusted = True

    def __init__(self, config: DummyConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config or DummyConfig(), *args, **kwargs)
        self.single_action_space = Box(-1, 1, (self.config.action_dim,), np.float32)
        height, width = self.config.img_height, self.config.img_width
        self._shapes = {"base": (height, width, 3), "wrist": (height // 2, width // 2, 3)}
        # A frame is a random window of these bytes, which costs one copy.
        size = height * width * 3 + _OFFSETS * len(self._shapes)
        self._pixels = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
        self._keys = np.zeros(self.num_envs, np.uint32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        self._keys[rows] = seeds
        return self._observe(self.all_rows)[0], {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        self._keys[rows] += KEY_STRIDE
        observation, rewards, luck = self._observe(rows)
        terminated = luck < self.config.terminated_prob
        return observation, rewards, terminated, np.zeros(len(rows), bool), {}

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        offsets = mix(self._keys[rows]) % _OFFSETS
        images = {}
        for camera, (key, shape) in enumerate(self._shapes.items()):
            pixels = self._pixels[camera * _OFFSETS :]
            windows = np.lib.stride_tricks.sliding_window_view(pixels, np.prod(shape))
            images[key] = windows[offsets].reshape(-1, *shape)
        return images

    def _observe(self, rows: IndexArray) -> tuple[Observation, np.ndarray, np.ndarray]:
        """The observation, and two more uniform numbers a row."""
        size = self.config.state_dim
        noise = start_noise(self._keys[rows], 2 + size + size // 2)
        values = noise[:, 2:].astype(np.float32)
        states = {"robot_state": values[:, :size], "joint_angles": values[:, size:]}
        return Observation(self.images(rows), states, self.config.text), noise[:, 0], noise[:, 1]

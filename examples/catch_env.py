"""A custom env with images: move a paddle under a ball that bounces down between two walls.

    plugrl train examples/catch_env.py --algo.global-steps 30720

The policy sees only the picture, in which the ball's trail shows where it is heading.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from PIL import Image, ImageDraw

from plugrl_env_client.cli import main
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
from plugrl_protocol.common.flags import require_at_least

# Lengths are fractions of the picture's side.
RADIUS, REACH, PADDLE_SPEED, PADDLE_TOP = 0.05, 0.14, 0.06, 0.92
FALL_STEPS = 24
TRAIL = ((3, "#4a3550"), (2, "#8c4a55"), (1, "#e07a48"), (0, "#ffd666"))  # Age and colour.


@register_env_config("catch-v1")
@dataclass
class CatchConfig(BaseEnvConfig):
    size: int = 64
    """The picture's side, in pixels."""

    def __post_init__(self) -> None:
        require_at_least(16, self, "size", prefix="env.")


@register_env("catch-v1")
class CatchEnv(BaseEnv):
    """Catch a falling ball, from pixels. A catch pays 1 and a miss -1."""

    def __init__(self, config: CatchConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.single_action_space = Discrete(3)  # Left, stay, right.
        self.start, self.drift, self.paddle, self.time = np.zeros((4, self.num_envs))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        # Drawn from the episode's own seed, a start is the same in any slot of any process.
        for row, episode_seed in zip(*self.starting_rows(seed, options), strict=True):
            rng = np.random.default_rng(episode_seed)
            self.start[row], self.drift[row] = rng.uniform(), rng.uniform(-0.04, 0.04)
            self.paddle[row], self.time[row] = 0.5, 0
        return self.observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        moved = self.paddle[rows] + PADDLE_SPEED * (actions - 1)
        self.paddle[rows] = moved.clip(REACH, 1 - REACH)
        self.time[rows] += 1
        landed = self.time[rows] >= FALL_STEPS
        caught = landed & (abs(self.ball(rows)[0] - self.paddle[rows]) <= REACH)
        rewards = 2.0 * caught - landed
        return self.observe(rows), rewards, landed, np.zeros_like(landed), {"success": caught}

    def observe(self, rows: IndexArray) -> Observation:
        # `images` calls `render_rows`, unless the runner will, for just the frames that it needs.
        return Observation(self.images(rows), {}, "catch the ball")

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        size = self.config.size
        frames = np.empty((len(rows), size, size, 3), np.uint8)
        trail = [(size * self.ball(rows, age), age, colour) for age, colour in TRAIL]
        for i, paddle in enumerate(self.paddle[rows]):
            picture = Image.new("RGB", (size, size), "#141a33")
            pen = ImageDraw.Draw(picture)
            for centres, age, colour in trail:
                centre, radius = centres[:, i], size * RADIUS * (1 - age / 6)
                pen.ellipse([*(centre - radius), *(centre + radius)], colour)
            box = size * np.array([paddle - REACH, PADDLE_TOP, paddle + REACH, 0.97])
            pen.rectangle(box.tolist(), "#5fe0c0")
            frames[i] = picture
        return {"screen": frames}

    def ball(self, rows: IndexArray, age: int = 0) -> np.ndarray:
        """The x and the y of each ball, `age` steps ago."""
        time = self.time[rows] - age
        across = 1 - abs((self.start[rows] + self.drift[rows] * time) % 2 - 1)  # With its bounces.
        down = time / FALL_STEPS
        return RADIUS + np.array([across * (1 - 2 * RADIUS), down * (PADDLE_TOP - 2 * RADIUS)])


if __name__ == "__main__":
    main()

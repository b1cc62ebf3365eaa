"""A flock on a torus, with one boid in each slot."""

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
from plugrl_env_client.envs.boids import picture
from plugrl_env_client.envs.inputs import checked_floats, checked_rows, initial_states
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.seeds import KEY_STRIDE, start_noise

_EPISODE_STEPS = 200
_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)


@register_env_config("boids-v1")
@dataclass
class BoidsConfig(BaseEnvConfig):
    render: bool = False
    """Add the image `env`, of the whole flock, to observations."""


@register_env("boids-v1")
class BoidsEnv(BaseEnv):
    """Flocking: each env is a boid, and a process's envs are one flock."""

    extra = "boids"
    requires = simulators = ("numba",)
    truncates = is_trusted = rows_interact = True

    def __init__(self, config: BoidsConfig | None = None, *args: Any, **kwargs: Any) -> None:
        from plugrl_env_client.envs.boids import kernel

        super().__init__(config or BoidsConfig(), *args, **kwargs)
        count = self.num_envs
        self.single_action_space = Box(-1, 1, (1,), np.float32)
        self._side = 10 * count**0.5
        self._step, self._sense = kernel.step, kernel.sense
        self._grid = kernel.empty_grid(count, self._side)
        self._flock, self._turns = np.zeros((4, count)), np.zeros((count, 1))
        self._latest = np.zeros((count, 7), np.float32)
        self._limit = self.config.max_episode_steps or _EPISODE_STEPS
        self._steps, self._deadlines = 0, np.full(count, self._limit)
        self._first_deadline = self._limit

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        poses = initial_states(options, len(rows), 3)
        if poses is None:
            # Idle slots borrow a seed, and must not all start on top of its owner.
            noise = start_noise(seeds + rows * int(KEY_STRIDE), 3)
            poses = noise * [self._side, self._side, 2 * np.pi]
        elif not np.isfinite(poses).all():
            raise ValueError("initial_state must be finite")
        if len(rows):
            x, y, headings = poses.T
            self._flock[:, rows] = (
                x % self._side,
                y % self._side,
                np.cos(headings),
                np.sin(headings),
            )
            seen, rewards = np.empty_like(self._latest), np.empty(self.num_envs)
            self._sense(self._flock, self._side, *self._grid, seen, rewards)
            # The others keep what they last saw, which a server may already have acted on.
            self._latest[rows] = seen[rows]
            self._deadlines[rows] = self._steps + self._limit
            self._first_deadline = int(self._deadlines.min())
        return self._observe(), {}

    def step(self, actions: Action) -> StepResult:
        count = self.num_envs
        turns, rewards = self._turns, np.empty(count)
        # For a small flock, a new array of actions would be a noticeable part of the step.
        fits = type(actions) is np.ndarray and actions.shape == turns.shape
        turns[...] = actions if fits else checked_floats("actions", actions, turns.shape)
        if not self._step(self._flock, self._side, turns, *self._grid, self._latest, rewards):
            raise ValueError(f"The action for row {np.isnan(turns).argmax()} is NaN")
        self._steps += 1
        is_early = self._steps < self._first_deadline
        truncated = np.zeros(count, _BOOL) if is_early else self._deadlines <= self._steps
        return self._observe(), rewards, np.zeros(count, _BOOL), truncated, {}

    def poses(self) -> np.ndarray:
        """Each boid's x, y and heading in radians, as `initial_state` takes them."""
        x, y, u, v = self._flock
        return np.column_stack([x, y, np.arctan2(v, u)])

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        if not self.config.render:
            return {}
        rows = checked_rows(rows, self.num_envs)
        return {"env": picture.draw(self.poses().astype(_FLOAT32), self._side, rows)}

    def snapshot_rows(self, rows: IndexArray) -> np.ndarray:
        rows = checked_rows(rows, self.num_envs)
        snapshots = np.empty(
            len(rows), [("row", np.int64), ("poses", _FLOAT32, (self.num_envs, 3))]
        )
        snapshots["row"], snapshots["poses"] = rows, self.poses()
        return snapshots

    def render_snapshots(self, snapshots: np.ndarray) -> dict[str, ImageArray]:
        frames = np.empty((len(snapshots), picture.SIZE, picture.SIZE, 3), np.uint8)
        for frame, (row, poses) in zip(frames, snapshots, strict=True):
            frame[:] = picture.draw(poses, self._side, row[None])[0]
        return {"env": frames}

    def _observe(self) -> Observation:
        return Observation(self.images(self.all_rows), {"obs": self._latest.copy()}, "boids")

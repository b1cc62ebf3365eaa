"""Envs as users write them. The commands find them by the entry point beside this file."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from plugrl_env_client.envs.base_env import BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config


@register_env_config("whole-v1")
@dataclass
class WholeConfig(BaseEnvConfig):
    step_seconds: float = 0.0
    fault: str = ""


@register_env("whole-v1")
class WholeEnv(BaseEnv):
    """The probe's trajectory, from an env that steps all its rows and reuses its buffers."""

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Box(-1, 1, (3,), np.float32)
        self.t, self.a = np.zeros((num_envs, 1)), np.zeros((num_envs, 3))
        self.rewards = np.ones(num_envs, np.float32)
        self.lifetime = 3 + 2 * (np.arange(num_envs) % 3)
        self.ids = np.zeros(num_envs, int)

    def observe(self):
        return Observation({}, {"t": self.t, "a": self.a}, [f"env {i}" for i in self.ids])

    def reset(self, *, seed=None, options=None):
        rows = options.get("reset_indices", slice(None))
        self.t[rows] = self.a[rows] = 0
        self.ids[rows] = options["episode_ids"]
        return self.observe(), {}

    def step(self, actions):
        assert (self.t[:, 0] < self.lifetime).all(), "stepped past an ending"
        time.sleep(self.config.step_seconds)
        self.t += 1
        self.a[:] = actions
        actions[:] = 99  # Envs may write to their actions.
        if self.config.fault == "raise":
            raise ZeroDivisionError("the env's own fault")
        if self.config.fault == "die" and self.process_id == 1:
            os.kill(os.getpid(), 9)
        if self.config.fault == "nan":
            self.rewards[:] = np.nan
        rewards = self.rewards[:, None] if self.config.fault == "shape" else self.rewards
        info = {
            "id": self.ids,
            "worker": self.process_id,
            "label": "x",
            "matrix": np.zeros((self.num_envs, 2)),
            "nested": {"a": 1},
        }
        return self.observe(), rewards, self.t[:, 0] >= self.lifetime, self.t[:, 0] < 0, info


@register_env("luck-v1", max_episode_steps=100, best_reward_threshold_for_success=1.0)
class LuckEnv(BaseEnv):
    """Even seeds succeed after 5 steps, and odd ones run out of time."""

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Discrete(2)
        self.state = np.zeros((num_envs, 2))

    def reset(self, *, seed=None, options=None):
        rows = options.get("reset_indices", slice(None))
        self.state[rows, 0], self.state[rows, 1] = 0, options["episode_seeds"] % 2
        return Observation({}, {"obs": self.state}), {}

    def step(self, actions):
        self.state[:, 0] += 1
        won = (self.state == (5, 0)).all(axis=1)
        return Observation({}, {"obs": self.state}), won * 1.0, won, np.zeros_like(won), {}


@register_env("corner-v1")
class CornerEnv(BaseEnv):
    """Pays for naming the corner of a noisy 84x84 image in which a square lies."""

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Discrete(4)
        self.corners = np.zeros(num_envs, int)
        self.frames = np.zeros((num_envs, 84, 84, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        for row, episode_seed in zip(*self.starting_rows(seed, options), strict=True):
            rng = np.random.default_rng(episode_seed)
            self.corners[row] = corner = rng.integers(4)
            y, x = np.array(divmod(corner, 2)) * 42 + rng.integers(22, size=2)
            self.frames[row] = rng.integers(40, size=(84, 84, 1))
            self.frames[row, y : y + 20, x : x + 20] = 255
        return Observation({"camera": self.frames}, {}), {}

    def step(self, actions):
        right, ended = actions == self.corners, np.ones(self.num_envs, bool)
        return (
            Observation({"camera": self.frames}, {}),
            right * 1.0,
            ended,
            ~ended,
            {"success": right},
        )


@register_env_config("screen-v1")
@dataclass
class ScreenConfig(BaseEnvConfig):
    height: int = 32
    width: int = 32
    channels: int = 3
    keys: tuple[str, ...] = ("camera",)
    length: int = 5
    noisy: bool = False


@register_env("screen-v1")
class ScreenEnv(BaseEnv):
    """Episode k lasts `length + k % 3` steps and succeeds if k is even. Step t has grey 20 t."""

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        self.frames = np.zeros((num_envs, config.height, config.width, config.channels), np.uint8)
        self.state = np.zeros((num_envs, 2))

    def observe(self):
        self.frames[:] = (20 * self.state[:, 1] % 256)[:, None, None, None]
        if self.config.noisy:
            self.frames[:] = self.np_random.integers(256, size=self.frames.shape)
        text = [f"task {int(k) % 2}" for k in self.state[:, 0]]
        return Observation(dict.fromkeys(self.config.keys, self.frames), {"k/t": self.state}, text)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rows = options.get("reset_indices", slice(None))
        self.state[rows, 0], self.state[rows, 1] = options["episode_ids"], 0
        return self.observe(), {}

    def step(self, actions):
        self.state[:, 1] += 1
        k, t = self.state.T
        rewards, ended = actions[:, 0].copy(), t >= self.config.length + k % 3
        actions[:] = 0
        odd = {
            "set": {1},
            "ragged": [[1], [1, 2]],
            7: object(),
            "nan": np.nan,
            "z": 1j,
            "b": b"\xff",
        }
        info = {"success": ended & (k % 2 == 0), "k": k, "odd": odd, **odd}
        return self.observe(), rewards, ended, np.zeros_like(ended), info


@register_env("easel-v1")
class EaselEnv(BaseEnv):
    """Episode k lasts 7 + k steps. Writes what it was made to do to `work.txt`."""

    resets_lazily = True
    reference_returns = (5.0, 25.0)

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        self.state, self.work = np.zeros((num_envs, 2), int), []

    def note(self, what, rows):
        self.work += [f"{what} {k} {t}" for k, t in self.state[rows]]

    def reset(self, *, seed=None, options=None):
        rows = options["reset_indices"]
        self.state[rows, 0], self.state[rows, 1] = options["episode_ids"], 0
        self.note("reset", rows)
        return Observation(self.images(self.all_rows), {"obs": self.state}), {}

    def step_rows(self, rows, actions):
        self.state[rows, 1] += 1
        self.note("step", rows)
        k, t = self.state[rows].T
        seen = Observation(self.images(rows), {"obs": self.state[rows]})
        return seen, np.ones(len(rows)), t == 7 + k, t < 0, {}

    def render_rows(self, rows):
        self.note("draw", rows)
        return {"camera": np.zeros((len(rows), 8, 8, 3), np.uint8)}

    def close_extras(self):
        Path("work.txt").write_text("\n".join(self.work))


if __name__ == "__main__":
    from plugrl_env_client.cli import main

    main()

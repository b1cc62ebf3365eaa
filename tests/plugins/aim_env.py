"""A task that evolution learns in a few generations, from an env that steps all its rows."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from plugrl_env_client.envs.base_env import BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.seeds import start_noise


@register_env_config("aim-v1")
@dataclass
class AimConfig(BaseEnvConfig):
    freeze_at: int = 0


@register_env("aim-v1")
class AimEnv(BaseEnv):
    """Shows a new point (x, y) every other step, and episode k lasts 5 + k % 4 steps.

    The return is minus the mean squared miss of 0.4 (x - y) + 0.3. Doing nothing earns -0.2.
    """

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Box(-1, 1, (1,), np.float32)
        self.points, self.calls = np.zeros((num_envs, 5, 2)), 0
        self.t, self.length = np.zeros((2, num_envs), int)

    def observe(self):
        return Observation({}, {"point": self.points[self.all_rows, self.t // 2]})

    def reset(self, *, seed=None, options=None):
        rows, seeds = self.starting_rows(seed, options)
        self.points[rows] = 2 * start_noise(seeds, 10).reshape(-1, 5, 2) - 1
        self.t[rows], self.length[rows] = 0, 5 + options["episode_ids"] % 4
        return self.observe(), {}

    def step(self, actions):
        self.calls += 1
        if self.calls == self.config.freeze_at:
            Path("frozen").touch()
            time.sleep(600)
        x, y = self.observe().states["point"].T
        miss = actions[:, 0] - 0.4 * (x - y) - 0.3
        self.t += 1
        return self.observe(), -miss * miss / self.length, self.t == self.length, self.t < 0, {}

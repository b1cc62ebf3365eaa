"""The env of `soak.py`, whose observations say which step of which episode they are."""

import secrets
import time
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from plugrl_env_client.envs.base_env import BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config


@register_env_config("soak-v1")
@dataclass
class SoakConfig(BaseEnvConfig):
    pause: float = 0.1
    """Seconds that a step takes."""


@register_env("soak-v1", max_episode_steps=50)
class SoakEnv(BaseEnv):
    """Walk to the origin. The state `mark` holds an episode's id, its step and its last action."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        self._position = np.zeros((self.num_envs, 2))
        self._mark = np.zeros((self.num_envs, 4))

    def reset(self, *, seed=None, options=None):
        for row, episode_seed in zip(*self.starting_rows(seed, options), strict=True):
            self._position[row] = np.random.default_rng(episode_seed).uniform(-1, 1, 2)
            # Not from the seed: an episode that is run again makes new transitions.
            self._mark[row] = 1 + secrets.randbits(52), 0, 0, 0
        return self._observe(), {}

    def step(self, actions):
        time.sleep(self.config.pause)
        self._position += 0.05 * actions
        self._mark[:, 1] += 1
        self._mark[:, 2:] = actions
        distance = np.linalg.norm(self._position, axis=1)
        return self._observe(), -distance, distance < 0.05, np.zeros(self.num_envs, bool), {}

    def _observe(self):
        return Observation({}, {"position": self._position, "mark": self._mark})

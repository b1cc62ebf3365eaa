"""A task that any algorithm learns in seconds, and teachers for it."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Discrete

from plugrl_env_client.envs.base_env import BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.seeds import start_noise

_rng = np.random.default_rng(0)


@register_env_config("goal-v1")
@dataclass
class GoalConfig(BaseEnvConfig):
    discrete: bool = False


@register_env("goal-v1", max_episode_steps=6)
class GoalEnv(BaseEnv):
    """Shows a goal of 1 or 3, and pays 1 less the action's distance from it, for 6 steps.

    So the best return is 6, and the best without looking is 0. The second chunk of 4 is cut short.
    """

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Discrete(3, start=1) if config.discrete else Box(0, 4, (1,))
        self.goals = np.zeros((num_envs, 1))

    def reset(self, *, seed=None, options=None):
        rows, seeds = self.starting_rows(seed, options)
        self.goals[rows] = np.where(start_noise(seeds, 1) < 0.5, 1, 3)
        return Observation({}, {"goal": self.goals}), {}

    def step(self, actions):
        rewards = 1 - abs(actions.ravel() - self.goals.ravel())
        never = np.zeros(self.num_envs, bool)
        return Observation({}, {"goal": self.goals}), rewards, never, never, {}


def timid(observation):
    """Goes half way from the middle to the goal, give or take, for a return of about 3."""
    goals = observation["states"]["goal"][:, None].repeat(4, axis=1)
    return 1 + goals / 2 + _rng.normal(0, 0.2, goals.shape)


def exact(observation):
    return observation["states"]["goal"].astype(int)

"""An env whose step takes time for each row. Commands take it by its path."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plugrl_env_client.envs.dummy_env import DummyConfig, DummyEnv
from plugrl_env_client.runner import link
from plugrl_env_client.runner.dial import locate
from plugrl_env_client.utils.registration import register_env, register_env_config

sys.path.insert(0, str(Path(__file__).parents[1]))

from tcp_relay import Relay


@register_env_config("distant-v1")
@dataclass
class DistantConfig(DummyConfig):
    img_width: int = 8
    img_height: int = 8
    terminated_prob: float = 0.1
    row_seconds: float = 0.0
    round_trip: float = 0.0
    """The worker dials through a relay, even under `plugrl train`, which takes no address."""


@register_env("distant-v1", max_episode_steps=20)
class DistantEnv(DummyEnv):
    min_group_size = 2

    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        if config.round_trip:
            link.locate = lambda host, port: locate(host, Relay(port, config.round_trip).port)

    def render_rows(self, rows):
        return {}

    def step_rows(self, rows, actions):
        time.sleep(self.config.row_seconds * len(rows))
        observation, rewards, *rest = super().step_rows(rows, actions)
        # So that a row that got another's action shows in its return.
        return observation, rewards + actions.sum(1, np.float64), *rest

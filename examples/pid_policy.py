"""A policy plugin: a PID controller that balances CartPole, with an integral for each env.

plugrl-run-server examples/pid_policy.py eval --policy.kd 0.5
plugrl-run-env-client classic-v1 --num-envs 8
"""

from dataclasses import dataclass

import numpy as np

from plugrl_server.policy.configs import CallableConfig
from plugrl_server.registry import register_policy


@register_policy("pid-policy")
@dataclass
class PIDConfig(CallableConfig):
    """Balances CartPole with a PID controller."""

    kp: float = 1.0
    """Gain on the pole's angle."""
    ki: float = 0.05
    """Gain on the sum of the episode's angles."""
    kd: float = 0.3
    """Gain on the pole's angular velocity."""

    def make(self):
        return PID(self)


class PID:
    policy_id = "1"  # With the flags, this tells a client that a restarted server acts alike.

    def __init__(self, config):
        self.gains, self.sums = np.array([config.kp, config.ki, config.kd]), {}

    def __call__(self, observation, env_ids, episode_starts):
        _, _, angle, velocity = observation["states"]["obs"].T
        envs = env_ids.tolist()
        sums = angle + np.where(episode_starts, 0, [self.sums.get(env, 0) for env in envs])
        self.sums.update(zip(envs, sums, strict=True))
        push_right = self.gains @ [angle, sums, velocity] > 0
        return push_right[:, None]  # A chunk of one action for each row.

    def forget(self, env_ids):
        for env in env_ids.tolist():
            self.sums.pop(env, None)

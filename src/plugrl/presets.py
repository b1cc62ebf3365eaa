"""What `plugrl train` uses for an env when no flag says otherwise."""

from dataclasses import dataclass, field, replace
from typing import Any

from plugrl_server.algorithm.configs import PPOConfig
from plugrl_server.policy.configs import NetworkConfig


@dataclass(frozen=True)
class Preset:
    num_envs: int = 8
    num_procs: int = 1
    """Not taken from the machine's cores, so that a command means the same everywhere."""
    groups: int | None = None
    policy: NetworkConfig = field(default_factory=NetworkConfig)
    ppo: PPOConfig = field(default_factory=lambda: PPOConfig(batch_size=256, global_steps=512_000))


def _tuned(base: Preset, **ppo: Any) -> Preset:
    return replace(base, ppo=replace(base.ppo, **ppo))


# With `--env.render` these families add an image, which is for people unless a flag names it.
_CLASSIC = Preset(
    num_envs=64,
    policy=NetworkConfig(image_keys=()),
    ppo=PPOConfig(
        global_steps=409_600, buffer_size=4096, batch_size=512, update_epochs=8, learning_rate=2e-3
    ),
)
_MUJOCO = Preset(
    num_envs=32,
    num_procs=2,
    groups=1,  # One worker steps while the other waits, at half the messages.
    policy=NetworkConfig(image_keys=(), init_log_std=-0.5),
    ppo=PPOConfig(global_steps=2_998_272, buffer_size=8192, batch_size=256, learning_rate=6e-4),
)

# The settings of the PPO paper, with the 10M steps of four frames that it is reported at.
_ATARI = Preset(
    num_envs=8,
    policy=NetworkConfig(image_keys=("0", "1", "2", "3")),
    ppo=PPOConfig(
        global_steps=9_999_360,
        buffer_size=1024,
        batch_size=256,
        update_epochs=4,
        learning_rate=2.5e-4,
        clip_coef=0.1,
        clip_vloss=True,
        ent_coef=0.01,
        normalize_rewards=False,
        clip_rewards=True,
    ),
)

_BOIDS = Preset(
    num_envs=100,
    policy=NetworkConfig(image_keys=()),
    ppo=PPOConfig(
        global_steps=200_000,
        buffer_size=4000,
        batch_size=500,
        update_epochs=4,
        learning_rate=3e-3,
        gamma=0.9,
        gae_lambda=0.8,
    ),
)

_FAMILIES = {
    "boids-v1": _BOIDS,
    "classic-v1": _CLASSIC,
    "mujoco-v1": _MUJOCO,
    "d4rl-v1": _MUJOCO,
    "atari-v1": _ATARI,
}
_TASKS = {
    ("mujoco-v1", "Walker2d-v5"): _tuned(_MUJOCO, learning_rate=3e-4),
    ("classic-v1", "Acrobot-v1"): _tuned(_CLASSIC, global_steps=1_024_000),
    ("classic-v1", "Pendulum-v1"): _tuned(
        _CLASSIC, global_steps=819_200, gamma=0.97, learning_rate=1e-3, ent_coef=0.01
    ),
    # Only wide swings and a long horizon find the goal before the cost of moving stops all motion.
    ("classic-v1", "MountainCarContinuous-v0"): replace(
        _tuned(_CLASSIC, global_steps=1_048_576, buffer_size=16_384, gamma=0.999),
        policy=NetworkConfig(image_keys=(), init_log_std=0.7),
    ),
}


def preset_for(env_id: str, env_config: Any) -> Preset:
    task = str(getattr(env_config, "name", ""))
    return _TASKS.get((env_id, task)) or _FAMILIES.get(env_id) or Preset()

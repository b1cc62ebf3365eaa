"""What `plugrl train` uses for an env and an algorithm when no flag says otherwise."""

from dataclasses import dataclass, field, replace
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True)
class Preset:
    num_envs: int = 8
    num_procs: int = 1
    """Not taken from the machine's cores, so that a command means the same everywhere."""
    groups: int | None = None
    policy: Fields = field(default_factory=dict)
    algo: Fields = field(default_factory=dict)

    def tuned(self, policy: Fields | None = None, **algo: Any) -> "Preset":
        return replace(self, policy=self.policy | (policy or {}), algo=self.algo | algo)


# With two workers, one steps while the other waits, at half the messages of two groups.
_SIMULATORS = Preset(num_envs=32, num_procs=2, groups=1)
_CLASSIC = Preset(num_envs=64).tuned(
    global_steps=409_600, buffer_size=4096, batch_size=512, update_epochs=8, learning_rate=2e-3
)
_MUJOCO = _SIMULATORS.tuned(
    {"init_log_std": -0.5},
    global_steps=2_998_272,
    buffer_size=8192,
    batch_size=256,
    learning_rate=6e-4,
)
_SMALL_SAC = Preset(num_envs=4).tuned(
    {"hidden_dims": (128, 128)}, batch_size=128, learning_rate=1e-3
)
_POPULATION = {
    "classic-v1": Preset(num_envs=128).tuned(global_steps=1_000_000),
    "mujoco-v1": replace(_SIMULATORS, num_envs=64),
}

_PRESETS: dict[str, dict[str, Preset]] = {
    "ppo": {
        "": Preset().tuned(batch_size=256, global_steps=512_000),
        "classic-v1": _CLASSIC,
        "CartPole-v1": _CLASSIC.tuned(buffer_size=2048, update_epochs=4, learning_rate=4e-3),
        "Acrobot-v1": _CLASSIC.tuned(global_steps=1_024_000),
        "Pendulum-v1": _CLASSIC.tuned(
            global_steps=819_200, gamma=0.97, learning_rate=1e-3, ent_coef=0.01
        ),
        # Only wide swings and a long horizon find the goal before the cost of moving stops the car.
        "MountainCarContinuous-v0": _CLASSIC.tuned(
            {"init_log_std": 0.7}, global_steps=1_048_576, buffer_size=16_384, gamma=0.999
        ),
        "mujoco-v1": _MUJOCO,
        "Walker2d-v5": _MUJOCO.tuned(learning_rate=3e-4),
        # The settings of the PPO paper, and the 10M steps of four frames that it reports at.
        "atari-v1": Preset().tuned(
            {"image_keys": ("0", "1", "2", "3")},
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
        "boids-v1": Preset().tuned(
            global_steps=200_000,
            buffer_size=4000,
            batch_size=500,
            update_epochs=4,
            learning_rate=3e-3,
            gamma=0.9,
            gae_lambda=0.8,
        ),
    },
    "sac": {
        "": Preset(num_envs=4),
        "Pendulum-v1": _SMALL_SAC.tuned(global_steps=20_000, learning_starts=1000),
        "HalfCheetah-v5": _SMALL_SAC.tuned(global_steps=150_000),
    },
    "fpo": {"classic-v1": Preset(num_envs=64), "mujoco-v1": _SIMULATORS},
    "dppo": {"classic-v1": Preset(num_envs=64), "mujoco-v1": _SIMULATORS},
    "openes": _POPULATION,
    "cma-es": _POPULATION,
    "ars": {
        "": Preset(num_envs=16),
        "Hopper-v5": Preset(num_envs=16).tuned(alive_bonus=1.0, global_steps=3_000_000),
    },
    "erl": {
        "": Preset(num_envs=32),
        "Pendulum-v1": Preset(num_envs=32).tuned(global_steps=256_000),
        # The population finds the goal; a learner that is ahead of it only learns to stand still.
        "MountainCarContinuous-v0": Preset(num_envs=96).tuned(
            global_steps=1_000_000, update_ratio=0.005, episodes_per_member=3
        ),
    },
}
"""By algorithm, and then by task, by family, or under "" for all others."""

_ALIKE = {"d4rl-v1": "mujoco-v1"}
# With rendering on, these add an image, which is for people unless a flag names it.
_STATES_SUFFICE = ("classic-v1", "mujoco-v1", "boids-v1")


def preset_for(algorithm: str, env_id: str, env_config: Any) -> Preset:
    presets, family = _PRESETS.get(algorithm, {}), _ALIKE.get(env_id, env_id)
    task = str(getattr(env_config, "name", "")) if family in _STATES_SUFFICE else ""
    preset = next(
        (presets[key] for key in (task or family, family, "") if key in presets), Preset()
    )
    if family == "boids-v1":
        preset = replace(preset, num_envs=100)
    return preset.tuned({"image_keys": ()}) if family in _STATES_SUFFICE else preset

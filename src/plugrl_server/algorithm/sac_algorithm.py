"""The settings of SAC."""

from dataclasses import dataclass
from typing import Any, ClassVar

from plugrl_protocol.common.flags import require_at_least, require_fraction, require_positive
from plugrl_server.algorithm.base import Learner
from plugrl_server.algorithm.configs import TrainingConfig
from plugrl_server.policy.configs import PolicyConfig
from plugrl_server.policy.sac_policy import SquashedConfig
from plugrl_server.registry import register_algorithm


@dataclass
class OffPolicyConfig(TrainingConfig):
    policy_class: ClassVar[type[PolicyConfig]] = SquashedConfig
    takes_images: ClassVar[bool] = False

    buffer_size: int = 1_000_000
    """Transitions in the replay."""
    batch_size: int = 256
    """Transitions in a gradient step."""
    update_ratio: float = 1.0
    """Gradient steps for each transition. Clients wait as long as that takes."""
    learning_rate: float = 3e-4
    """Adam's step size for the actor."""
    critic_learning_rate: float = 1e-3
    """The same for the critics and the temperature."""
    gamma: float = 0.99
    """Discount for each chunk."""
    tau: float = 0.005
    """How far the target critics follow in a gradient step."""
    init_temperature: float = 1.0
    """The first weight on entropy, which is then tuned to an entropy of -1 for each number."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "buffer_size", "batch_size", prefix="algo.")
        require_at_least(0, self, "learning_rate", "critic_learning_rate", prefix="algo.")
        require_positive(self, "update_ratio", "init_temperature", prefix="algo.")
        require_fraction(self, "gamma", "tau", prefix="algo.")


@register_algorithm("sac", default={"save_interval": 10_000})
@dataclass
class SACConfig(OffPolicyConfig):
    """Soft actor-critic."""

    shared_products: ClassVar[int] = 16

    learning_starts: int = 5000
    """Transitions before the first gradient step, with random actions unless from a checkpoint."""
    train_freq: int = 64
    """Transitions between updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, self, "learning_starts", prefix="algo.")
        require_at_least(1, self, "train_freq", prefix="algo.")

    @property
    def steps_per_update(self) -> int:
        return self.train_freq

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.sac import SAC

        return SAC(self, model, seed)

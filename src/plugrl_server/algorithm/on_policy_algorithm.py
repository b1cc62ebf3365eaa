"""The settings of PPO, and of FPO and DPPO, which bring it to flow and diffusion policies."""

from dataclasses import dataclass
from typing import Any, ClassVar

from plugrl_protocol.common.flags import require_at_least, require_fraction, require_positive
from plugrl_server.algorithm.base import Learner
from plugrl_server.algorithm.configs import TrainingConfig
from plugrl_server.policy.configs import PolicyConfig
from plugrl_server.policy.generative_policy import DiffusionConfig, FlowConfig
from plugrl_server.registry import register_algorithm


@dataclass
class OnPolicyConfig(TrainingConfig):
    shared_products: ClassVar[int] = 6

    train_itrs: int | None = None
    """Stop after this many updates instead."""
    buffer_size: int = 2048
    """Transitions in an update, over all envs."""
    batch_size: int = 64
    """Transitions in a gradient step."""
    update_epochs: int = 10
    """Passes over the buffer in an update."""
    learning_rate: float = 3e-4
    """Adam's step size."""
    anneal_lr: bool = True
    """Lower the step size linearly to zero over the run."""
    gamma: float = 0.99
    """Discount for each chunk."""
    gae_lambda: float = 0.95
    """Lambda of generalised advantage estimation."""
    clip_coef: float = 0.2
    """How far the probability ratio may leave 1."""
    clip_vloss: bool = False
    """Limit the change of the value by clip-coef too."""
    norm_adv: bool = True
    """Standardise the advantages of each gradient step."""
    vf_coef: float = 0.5
    """Weight of the value loss."""
    max_grad_norm: float = 0.5
    """Scale gradients down to this norm."""
    target_kl: float | None = None
    """End an update after the first epoch whose approximate KL passes this."""
    normalize_rewards: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    clip_rewards: bool = False
    """Learn from the sign of each reward, as is usual on Atari. Reported returns stay raw."""
    critic_learning_rate: float | None = None
    """Another step size for the critic."""
    critic_warmup_steps: int = 0
    """Train only the critic for this many transitions, as a cloned policy comes without one."""
    freeze_statistics: bool = False
    """Keep the observation statistics that the policy came with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = "train_itrs", "buffer_size", "batch_size", "update_epochs"
        require_at_least(1, self, *counts, prefix="algo.")
        amounts = "learning_rate", "critic_learning_rate", "critic_warmup_steps", "vf_coef"
        require_at_least(0, self, *amounts, prefix="algo.")
        require_positive(self, "clip_coef", "max_grad_norm", "target_kl", prefix="algo.")
        require_fraction(self, "gamma", "gae_lambda", prefix="algo.")

    @property
    def total_steps(self) -> int:
        return self.train_itrs * self.buffer_size if self.train_itrs else self.global_steps

    @property
    def steps_per_update(self) -> int:
        return self.buffer_size


@register_algorithm("ppo")
@dataclass
class PPOConfig(OnPolicyConfig):
    """Proximal policy optimisation."""

    ent_coef: float = 0.0
    """Weight of the entropy bonus."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, self, "ent_coef", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.ppo import PPO

        return PPO(self, model, seed)


_FINETUNE = {"critic_warmup_steps": 16_384, "freeze_statistics": True, "learning_rate": 1e-4}


@register_algorithm(
    "fpo",
    default={
        "buffer_size": 8192,
        "batch_size": 512,
        "update_epochs": 8,
        "clip_coef": 0.05,
        "learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
    },
    finetune=_FINETUNE,
)
@dataclass
class FPOConfig(OnPolicyConfig):
    """Flow policy optimisation."""

    policy_class: ClassVar[type[PolicyConfig]] = FlowConfig
    shared_products: ClassVar[int] = 27

    samples_per_action: int = 8
    """Pairs of noise and time over which an action's flow-matching loss is averaged."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "samples_per_action", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.fpo import FPO

        return FPO(self, model, seed)


@register_algorithm(
    "dppo",
    default={
        "global_steps": 1_200_000,
        "buffer_size": 8000,
        "batch_size": 2000,
        "update_epochs": 5,
        "clip_coef": 0.1,
        "critic_learning_rate": 1e-3,
    },
    hopper={},
    finetune=_FINETUNE | {"clip_coef": 0.01, "gamma_denoising": 0.99},
)
@dataclass
class DPPOConfig(OnPolicyConfig):
    """Diffusion policy policy optimisation. Its batch size counts denoising steps."""

    policy_class: ClassVar[type[PolicyConfig]] = DiffusionConfig

    gamma_denoising: float = 1.0
    """Discount of the advantage for each denoising step that follows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "gamma_denoising", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.dppo import DPPO

        return DPPO(self, model, seed)

"""The algorithms' settings, apart from their code so that reading flags imports no JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from plugrl_protocol.common.flags import require_at_least, require_fraction, require_positive
from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.base import Learner, Sleeper
from plugrl_server.policy.configs import NetworkConfig, PolicyConfig


@dataclass
class AlgorithmConfig:
    name: ClassVar[str]
    trains: ClassVar[bool] = False

    global_steps: int | None = None
    """Stop after this many transitions. A transition is one chunk of one env."""
    policy_checkpoint_path: Path | None = None
    """Start from these weights: a step folder, or a run folder for its latest."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "global_steps", prefix="algo.")

    def check_policy(self, policy: PolicyConfig) -> None:
        if self.policy_checkpoint_path is not None and not isinstance(policy, NetworkConfig):
            raise PlugRLError(f"{policy.name} has no weights for --algo.policy-checkpoint-path")

    @property
    def total_steps(self) -> int | None:
        return self.global_steps

    @property
    def steps_per_update(self) -> int | None:
        """None for an algorithm that takes no transitions."""
        return None

    def learner(self, model: Any, seed: int) -> Learner:
        """Called once the policy is built, if there are to be updates."""
        raise NotImplementedError


@dataclass
class DummyConfig(AlgorithmConfig):
    """Learns nothing, and never stops or sleeps unless told to."""

    name: ClassVar[str] = "dummy"

    fake_inference_duration_sec: float = 0.0
    """Sleep this long for each batch of requests."""
    fake_learn_duration_sec: float = 0.0
    """Sleep this long for each pretended update."""
    fake_learn_freq: int | None = None
    """Transitions for each pretended update: 100 if they have a duration, otherwise no updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        durations = "fake_inference_duration_sec", "fake_learn_duration_sec"
        require_at_least(0, self, *durations, prefix="algo.")
        require_at_least(1, self, "fake_learn_freq", prefix="algo.")

    @property
    def steps_per_update(self) -> int | None:
        return self.fake_learn_freq or (100 if self.fake_learn_duration_sec else None)

    def learner(self, model: Any, seed: int) -> Learner:
        return Sleeper(self.fake_learn_duration_sec)


@dataclass
class EvalConfig(AlgorithmConfig):
    """Scores a fixed policy."""

    name: ClassVar[str] = "eval"

    num_episodes: int | None = None
    """Score the first this many episodes that start, and stop when they have all ended."""
    assign_episodes: bool = False
    """Hand those episodes and their seeds out to the clients, which then plan none themselves."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "num_episodes", prefix="algo.")
        if self.assign_episodes and self.num_episodes is None:
            raise PlugRLError("--algo.assign-episodes needs --algo.num-episodes")


@dataclass
class PPOConfig(AlgorithmConfig):
    """Proximal policy optimisation."""

    name: ClassVar[str] = "ppo"
    trains: ClassVar[bool] = True

    global_steps: int = 1_000_000
    """Stop after this many transitions. A transition is one chunk of one env."""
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
    ent_coef: float = 0.0
    """Weight of the entropy bonus."""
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
    save_interval: int = 100
    """Updates between checkpoints. One is also saved whenever the server stops."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = "train_itrs", "buffer_size", "batch_size", "update_epochs", "save_interval"
        require_at_least(1, self, *counts, prefix="algo.")
        require_at_least(0, self, "learning_rate", "ent_coef", "vf_coef", prefix="algo.")
        require_positive(self, "clip_coef", "max_grad_norm", "target_kl", prefix="algo.")
        require_fraction(self, "gamma", "gae_lambda", prefix="algo.")

    def check_policy(self, policy: PolicyConfig) -> None:
        if not isinstance(policy, NetworkConfig):
            raise PlugRLError(
                f"ppo cannot train {policy.name}; use gaussian-policy or categorical-policy"
            )
        if policy.deterministic:
            raise PlugRLError("ppo learns from sampled actions; leave out --policy.deterministic")

    @property
    def total_steps(self) -> int:
        return self.train_itrs * self.buffer_size if self.train_itrs else self.global_steps

    @property
    def steps_per_update(self) -> int:
        return self.buffer_size

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.ppo import PPO

        return PPO(self, model, seed)


ALGORITHMS: dict[str, dict[str, AlgorithmConfig]] = {
    config.name: {"default": config} for config in (DummyConfig(), EvalConfig(), PPOConfig())
}
"""The variants of each algorithm."""

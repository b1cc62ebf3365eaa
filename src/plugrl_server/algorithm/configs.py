"""The algorithms' settings, apart from their code so that reading flags imports no JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from plugrl_protocol.common.flags import require_at_least
from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.base import Learner, Sleeper
from plugrl_server.policy.configs import ActorCriticConfig, PolicyConfig
from plugrl_server.registry import register_algorithm


@dataclass
class AlgorithmConfig:
    name: ClassVar[str]
    trains: ClassVar[bool] = False
    policy_class: ClassVar[type[PolicyConfig]] = PolicyConfig
    """What it can work with, and so what `plugrl train` gives it."""
    takes_images: ClassVar[bool] = True
    is_greedy: ClassVar[bool] = False
    """Whether it trains a policy that acts without noise."""
    assigns: ClassVar[bool] = False
    """Whether its learner plans the episodes."""
    usual_hidden_dims: ClassVar[tuple[int, ...] | None] = None
    shared_products: ClassVar[int] = 0
    """About how often a gradient step multiplies by a hidden layer, if devices share its rows."""

    global_steps: int | None = None
    """Stop after this many transitions. A transition is one chunk of one env."""
    policy_checkpoint_path: Path | None = None
    """Start from these weights: a step folder, or a run folder for its latest."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "global_steps", prefix="algo.")

    def fits(self, policy: PolicyConfig) -> bool:
        return isinstance(policy, self.policy_class)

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


@register_algorithm("dummy")
@dataclass
class DummyConfig(AlgorithmConfig):
    """Learns nothing, and never stops or sleeps unless told to."""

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
        return Sleeper(self, model, seed)


@register_algorithm("eval")
@dataclass
class EvalConfig(AlgorithmConfig):
    """Scores a fixed policy."""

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
class TrainingConfig(AlgorithmConfig):
    trains: ClassVar[bool] = True
    policy_class: ClassVar[type[PolicyConfig]] = ActorCriticConfig

    global_steps: int = 1_000_000
    """Stop after this many transitions. A transition is one chunk of one env."""
    save_interval: int = 100
    """Updates between checkpoints. One is also saved by the clock, and when the server stops."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "save_interval", prefix="algo.")

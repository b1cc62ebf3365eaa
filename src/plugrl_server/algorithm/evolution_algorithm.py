"""The settings of the algorithms that score a population, a generation at a time."""

from dataclasses import dataclass
from typing import Any, ClassVar

from plugrl_protocol.common.flags import (
    require_at_least,
    require_between,
    require_fraction,
    require_positive,
)
from plugrl_protocol.errors import PlugRLError, missing_extra
from plugrl_server.algorithm.base import Learner
from plugrl_server.algorithm.configs import TrainingConfig
from plugrl_server.algorithm.sac_algorithm import OffPolicyConfig
from plugrl_server.registry import register_algorithm


@dataclass
class EvolutionConfig(TrainingConfig):
    takes_images: ClassVar[bool] = False
    is_greedy: ClassVar[bool] = True
    assigns: ClassVar[bool] = True
    usual_hidden_dims: ClassVar[tuple[int, ...]] = (16, 16)

    global_steps: int = 2_000_000
    """Stop after the generation that reaches this many transitions."""
    population_size: int = 128
    """Members in a generation."""
    episodes_per_member: int = 1
    """Over which its fitness is averaged. All members play from the same starts."""
    sigma: float = 0.02
    """The deviation of the noise on the weights."""
    alive_bonus: float = 0.0
    """Take this off the fitness for each env step, so that standing still does not pay."""
    normalize_observations: bool = True
    """Standardise states by running statistics, which move only between generations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(2, 2**16, self, "population_size", prefix="algo.")
        require_between(1, 2**10, self, "episodes_per_member", prefix="algo.")
        require_positive(self, "sigma", prefix="algo.")
        require_between(-(10**9), 10**9, self, "alive_bonus", prefix="algo.")


@dataclass
class MirroredConfig(EvolutionConfig):
    learning_rate: float = 0.01
    """The step size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, self, "learning_rate", prefix="algo.")
        if self.population_size % 2:
            raise PlugRLError("--algo.population-size must be even: members come in mirrored pairs")


@register_algorithm("openes")
@dataclass
class OpenESConfig(MirroredConfig):
    """OpenAI's evolution strategy."""

    weight_decay: float = 0.005
    """Pulls the weights towards zero."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, self, "weight_decay", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.openes import OpenES

        return OpenES(self, model, seed)


@register_algorithm("ars", default={"population_size": 16, "sigma": 0.025, "learning_rate": 0.02})
@dataclass
class ARSConfig(MirroredConfig):
    """Augmented random search, by default over a linear policy."""

    usual_hidden_dims: ClassVar[tuple[int, ...]] = ()

    top_directions: int | None = None
    """Step along only this many of the mirrored pairs. By default the better half."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, self.population_size // 2, self, "top_directions", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.ars import ARS

        return ARS(self, model, seed)


@register_algorithm("cma-es", default={"sigma": 0.1})
@dataclass
class CMAConfig(EvolutionConfig):
    """The covariance matrix adaptation evolution strategy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(4, self, "population_size", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        if reason := missing_extra("server", ["cmaes", "threadpoolctl"]):
            raise PlugRLError(f"cma-es needs the server extra: {reason}")

        from plugrl_server.algorithm.cma_es import CMAES

        return CMAES(self, model, seed)


@register_algorithm(
    "erl",
    default={
        "global_steps": 500_000,
        "population_size": 32,
        "sigma": 0.1,
        "update_ratio": 0.1,
        "learning_rate": 1e-3,
    },
)
@dataclass
class ERLConfig(EvolutionConfig, OffPolicyConfig):
    """Evolutionary reinforcement learning: a population fills the replay of a SAC learner."""

    usual_hidden_dims: ClassVar[tuple[int, ...]] = (64, 64)

    elites: int = 4
    """The best members, which survive unchanged."""
    tournament_size: int = 3
    """Members that compete to be each parent."""
    mutation_fraction: float = 0.1
    """The share of a child's weights that get noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, self.population_size - 1, self, "elites", prefix="algo.")
        require_at_least(1, self, "tournament_size", prefix="algo.")
        require_fraction(self, "mutation_fraction", prefix="algo.")

    def learner(self, model: Any, seed: int) -> Learner:
        from plugrl_server.algorithm.erl import ERL

        return ERL(self, model, seed)

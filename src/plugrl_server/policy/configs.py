"""The policies' settings, apart from their code so that reading flags imports no JAX."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from plugrl_protocol.common.flags import require_at_least, require_between
from plugrl_protocol.errors import PlugRLError


@dataclass
class PolicyConfig:
    name: ClassVar[str]

    device: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    """Where the policy runs. `auto` takes the GPU if there is one."""
    action_dim: int | None = None
    """Numbers in an action, or choices if it is discrete. Normally the client announces it."""
    action_horizon: int | None = None
    """Actions in a chunk: 1, or as in the checkpoint."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "action_dim", "action_horizon", prefix="policy.")


@dataclass
class DummyPolicyConfig(PolicyConfig):
    """Random actions within each client's bounds. Needs no JAX."""

    name: ClassVar[str] = "dummy-policy"

    action_horizon: int = 4
    """Actions in a chunk."""
    discrete: bool = False
    """Choose among action-dim actions. Normally the client announces this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device in ("cuda", "gpu"):
            raise PlugRLError(f"dummy-policy runs on the CPU, not on --policy.device {self.device}")


@dataclass
class NetworkConfig(PolicyConfig):
    """A Gaussian or a categorical policy, whichever suits the env's actions."""

    name: ClassVar[str] = "auto"

    obs_dim: int | None = None
    """Numbers in the chosen states. Normally read from the first observation."""
    state_keys: tuple[str, ...] | None = None
    """The states that the policy sees. By default all."""
    image_keys: tuple[str, ...] | None = None
    """The images that the policy sees. By default all."""
    hidden_dims: tuple[int, ...] | None = None
    """Hidden layers of the actor and of the critic: 64 64, or none behind images alone."""
    init_log_std: float | None = None
    """A new Gaussian's log deviation, where the action's bounds are -1 and 1. By default 0."""
    deterministic: bool = False
    """Take the most likely action instead of sampling."""
    cpu_threads: int | None = None
    """Threads for JAX on the CPU. By default half of the cores, leaving the rest to envs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "obs_dim", "cpu_threads", prefix="policy.")
        require_between(-10, 2, self, "init_log_std", prefix="policy.")
        if min(self.hidden_dims or (1,)) < 1:
            raise PlugRLError(f"--policy.hidden-dims must be at least 1, not {self.hidden_dims}")


@dataclass
class GaussianConfig(NetworkConfig):
    """Continuous actions from states (MLP), images (CNN) or both."""

    name: ClassVar[str] = "gaussian-policy"


@dataclass
class CategoricalConfig(NetworkConfig):
    """Discrete actions from states (MLP), images (CNN) or both."""

    name: ClassVar[str] = "categorical-policy"


POLICIES: dict[str, dict[str, PolicyConfig]] = {
    config.name: {"default": config}
    for config in (DummyPolicyConfig(), GaussianConfig(), CategoricalConfig())
}
"""The variants of each policy."""

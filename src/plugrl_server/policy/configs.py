"""The policies' settings, apart from their code so that reading flags imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from plugrl_protocol.common.flags import require_at_least, require_between
from plugrl_protocol.errors import PlugRLError
from plugrl_server.policy.base import Policy
from plugrl_server.registry import register_policy

if TYPE_CHECKING:
    from plugrl_server.algorithm.configs import AlgorithmConfig
    from plugrl_server.checkpoints import Checkpoint
    from plugrl_server.policy.network import Network
    from plugrl_server.policy.spec import PolicySpec

Device = Literal["auto", "cpu", "cuda", "gpu"]


@dataclass
class Occasion:
    """What a policy is started for."""

    algo: "AlgorithmConfig"
    seed: int
    saved: "Checkpoint | None"
    is_repeatable: bool = False


@dataclass
class PolicyConfig:
    name: ClassVar[str]

    action_dim: int | None = None
    """Numbers in an action, or choices if it is discrete. Normally the client announces it."""
    action_horizon: int | None = None
    """Actions in a chunk: 1, or as in the checkpoint."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "action_dim", "action_horizon", prefix="policy.")

    def start(self, occasion: Occasion) -> Policy:
        raise NotImplementedError


def metadata_of(config: PolicyConfig) -> dict[str, object]:
    """What the flags alone tell a client."""
    sizes = {"action_horizon": config.action_horizon, "action_dim": config.action_dim}
    return {"policy": config.name, **sizes}


@register_policy("dummy-policy")
@dataclass
class DummyPolicyConfig(PolicyConfig):
    """Random actions within each client's bounds. Needs no JAX."""

    device: Device = "auto"
    """It runs on the CPU."""
    action_horizon: int = 4
    """Actions in a chunk."""
    discrete: bool = False
    """Choose among action-dim actions. Normally the client announces this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device in ("cuda", "gpu"):
            raise PlugRLError(f"dummy-policy runs on the CPU, not on --policy.device {self.device}")

    def start(self, occasion: Occasion) -> Policy:
        from plugrl_server.policy.dummy import DummyPolicy

        return DummyPolicy(self)


@dataclass
class CallableConfig(PolicyConfig):
    action_horizon: int | None = None
    """Send at most this many actions of each chunk."""

    def make(self) -> Callable[..., Any]:
        """From an observation map of n rows to actions `[n, horizon, *shape]`."""
        raise NotImplementedError

    def start(self, occasion: Occasion) -> Policy:
        from plugrl_server.policy.callables import CallablePolicy

        return CallablePolicy(self)


@register_policy("python-policy")
@dataclass
class PythonPolicyConfig(CallableConfig):
    """Any callable, in any framework. Needs no JAX."""

    target: str = ""
    """MODULE:NAME or FILE.py:NAME, of a callable or of a class whose instances are."""

    def make(self) -> Callable[..., Any]:
        from plugrl_server.policy.targets import load_target

        return load_target(self.target)


@dataclass
class NetworkConfig(PolicyConfig):
    """The checkpoint's policy, or else a Gaussian or a categorical one, as the env requires."""

    name: ClassVar[str] = "auto"
    is_discrete: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = False
    """Whether it squashes its actions, and so needs bounds on them."""
    imitates: ClassVar[bool] = True
    """Whether its network has an `imitation_loss`."""
    usual_hidden_dims: ClassVar[tuple[int, ...] | None] = None
    usual_options: ClassVar[dict[str, Any]] = {}
    """The fields that are saved with the weights, and what None in each of them stands for."""

    device: Device = "auto"
    """Where the policy runs. `auto` takes the GPU if there is one."""
    obs_dim: int | None = None
    """Numbers in the chosen states. Normally read from the first observation."""
    state_keys: tuple[str, ...] | None = None
    """The states that the policy sees. By default all."""
    image_keys: tuple[str, ...] | None = None
    """The images that the policy sees. By default all, if the algorithm can learn from images."""
    hidden_dims: tuple[int, ...] | None = None
    """Hidden layers. By default as suits the policy, the algorithm and the inputs."""
    deterministic: bool = False
    """Act without noise instead of sampling."""
    cpu_threads: int | None = None
    """Threads for JAX on the CPU. By default as suits the size of a gradient step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "obs_dim", "cpu_threads", prefix="policy.")
        if min(self.hidden_dims or (1,)) < 1:
            raise PlugRLError(f"--policy.hidden-dims must be at least 1, not {self.hidden_dims}")

    @staticmethod
    def network(spec: "PolicySpec") -> "Network":
        from plugrl_server.policy.actor_critic import ActorCritic

        return ActorCritic(spec)

    def start(self, occasion: Occasion) -> Policy:
        from plugrl_server.device import start_jax

        device = start_jax(self, occasion.is_repeatable, occasion.algo)

        from plugrl_server.policy.network_source import NetworkPolicy

        return NetworkPolicy(self, occasion, device)


@dataclass
class ActorCriticConfig(NetworkConfig):
    """A Gaussian or a categorical policy, whichever suits the env's actions."""

    init_log_std: float | None = None
    """A new Gaussian's log deviation, where the action's bounds are -1 and 1. By default 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(-10, 2, self, "init_log_std", prefix="policy.")


@register_policy("gaussian-policy")
@dataclass
class GaussianConfig(ActorCriticConfig):
    """Continuous actions from states (MLP), images (CNN) or both."""


@register_policy("categorical-policy")
@dataclass
class CategoricalConfig(ActorCriticConfig):
    """Discrete actions from states (MLP), images (CNN) or both."""

    is_discrete: ClassVar[bool] = True

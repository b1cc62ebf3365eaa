"""The settings of the flow and the diffusion policy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from plugrl_protocol.common.flags import require_between
from plugrl_server.policy.configs import NetworkConfig
from plugrl_server.registry import register_policy

if TYPE_CHECKING:
    from plugrl_server.policy.network import Network
    from plugrl_server.policy.spec import PolicySpec


@register_policy("fpo-policy")
@dataclass
class FlowConfig(NetworkConfig):
    """Continuous actions from noise, along a learnt flow."""

    is_bounded: ClassVar[bool] = True
    usual_hidden_dims: ClassVar[tuple[int, ...]] = (64, 64)
    usual_options: ClassVar[dict[str, Any]] = {"flow_steps": 10}

    flow_steps: int | None = None
    """Euler steps from the noise to the action. By default 10."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(2, 1000, self, "flow_steps", prefix="policy.")

    @staticmethod
    def network(spec: "PolicySpec") -> "Network":
        from plugrl_server.policy.flow import Flow

        return Flow(spec)


@register_policy("dppo-policy", hopper={})
@dataclass
class DiffusionConfig(NetworkConfig):
    """Continuous actions from noise, by denoising diffusion."""

    is_bounded: ClassVar[bool] = True
    usual_hidden_dims: ClassVar[tuple[int, ...]] = (64, 64)
    usual_options: ClassVar[dict[str, Any]] = {"denoising_steps": 10, "trained_steps": 10}

    denoising_steps: int | None = None
    """From the noise to the action. By default 10."""
    trained_steps: int | None = None
    """dppo trains at most this many of the last ones, by default 10. The rest stay as cloned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, 1000, self, "denoising_steps", "trained_steps", prefix="policy.")

    @staticmethod
    def network(spec: "PolicySpec") -> "Network":
        from plugrl_server.policy.diffusion import Diffusion

        return Diffusion(spec)

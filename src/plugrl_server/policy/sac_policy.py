"""The settings of SAC's policy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from plugrl_server.policy.configs import NetworkConfig
from plugrl_server.registry import register_policy

if TYPE_CHECKING:
    from plugrl_server.policy.network import Network
    from plugrl_server.policy.spec import PolicySpec


@register_policy("sac-policy")
@dataclass
class SquashedConfig(NetworkConfig):
    """Continuous actions from a tanh-squashed Gaussian, with twin critics."""

    is_bounded: ClassVar[bool] = True
    imitates: ClassVar[bool] = False
    usual_hidden_dims: ClassVar[tuple[int, ...]] = (256, 256)

    @staticmethod
    def network(spec: "PolicySpec") -> "Network":
        from plugrl_server.policy.squashed import Squashed

        return Squashed(spec)

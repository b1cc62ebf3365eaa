"""The shape of a network policy, settled from its flags and its first env or its checkpoint."""

from dataclasses import dataclass
from typing import Any, TypeVar

from plugrl_protocol.errors import PlugRLError, Refusal
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import EnvDescription, Inputs
from plugrl_server.policy.configs import CategoricalConfig, GaussianConfig, NetworkConfig

_USUAL_DIM = 6
_Shape = TypeVar("_Shape")


@dataclass(frozen=True)
class PolicySpec:
    name: str
    inputs: Inputs
    action_space: ActionSpace
    hidden_dims: tuple[int, ...]
    horizon: int

    @staticmethod
    def for_env(config: NetworkConfig, env: EnvDescription) -> "PolicySpec":
        discrete = isinstance(config, CategoricalConfig)
        space = env.actions_for(config.name, config.action_dim, _USUAL_DIM, discrete)
        name = CategoricalConfig.name if space.discrete else GaussianConfig.name
        if space.discrete and space.shape:
            raise env.misfit(name, "it chooses one discrete action at a time")
        if config.name not in (name, NetworkConfig.name):
            raise env.misfit(config.name, f"start the server with {name}")
        if space.discrete and config.init_log_std is not None:
            raise env.misfit(name, "only continuous actions have a --policy.init-log-std")
        inputs = Inputs(
            _chosen(env.inputs.states, config.state_keys, "state", env),
            _chosen(env.inputs.images, config.image_keys, "image", env),
        )
        if not (inputs.state_size or inputs.images):
            raise Refusal(f"{name} would see nothing of {env.name}, which has {env.inputs}")
        if config.obs_dim not in (None, inputs.state_size):
            raise Refusal(
                f"{name} does not fit {env.name}, which has {inputs}: "
                f"the server has --policy.obs-dim {config.obs_dim}"
            )
        _require_buildable(inputs, space, env)
        usual = (64, 64) if inputs.states else ()
        hidden_dims = usual if config.hidden_dims is None else config.hidden_dims
        return PolicySpec(name, inputs, space, hidden_dims, config.action_horizon or 1)

    def check_env(self, env: EnvDescription) -> None:
        if env.action_space not in (None, self.action_space):
            raise env.misfit(self.name, f"the policy gives {self.action_space}")

    def check_flags(self, config: NetworkConfig, source: object) -> None:
        """Refuse flags that a saved policy contradicts."""
        if config.name not in (self.name, NetworkConfig.name):
            raise PlugRLError(f"{source} holds a {self.name}, not a {config.name}")
        saved: dict[str, Any] = {
            "obs_dim": self.inputs.state_size,
            "action_dim": self.action_space.dim,
            "action_horizon": self.horizon,
            "hidden_dims": self.hidden_dims,
            "state_keys": tuple(self.inputs.states),
            "image_keys": tuple(self.inputs.images),
        }
        for field, value in saved.items():
            if (given := getattr(config, field)) not in (None, value):
                flag = f"--policy.{field.replace('_', '-')}"
                raise PlugRLError(f"{source} was saved with {flag} {value}, not {given}")


def _require_buildable(inputs: Inputs, space: ActionSpace, env: EnvDescription) -> None:
    """The first client sizes the networks, which must not let it exhaust the server."""
    shapes = inputs.images.values()
    sizes = {
        "numbers in its states": (inputs.state_size, 2**17),
        "numbers or choices in an action": (space.dim, 2**16),
        "sizes of image": (len({shape[:2] for shape in shapes}), 16),
        "channels in its images": (sum(shape[2] for shape in shapes), 1024),
    }
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise Refusal(f"{env.name} has {size:,} {what}; a network policy takes {limit:,}")
    if not all(map(all, shapes)):
        raise Refusal(f"{env.name} has an image without pixels: {inputs}")


def _chosen(
    offered: dict[str, _Shape], keys: tuple[str, ...] | None, kind: str, env: EnvDescription
) -> dict[str, _Shape]:
    if missing := [key for key in keys or () if key not in offered]:
        raise Refusal(f"--policy.{kind}-keys names {missing[0]!r}, but {env.name} has {env.inputs}")
    return offered if keys is None else {key: offered[key] for key in keys}

"""The shape of a network policy, settled from its flags and its first env or its checkpoint."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from plugrl_protocol.errors import PlugRLError, Refusal, printable
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.algorithm.configs import AlgorithmConfig
from plugrl_server.policy.base import EnvDescription, Inputs
from plugrl_server.policy.configs import CategoricalConfig, GaussianConfig, NetworkConfig
from plugrl_server.registry import ALGORITHMS, POLICIES

_USUAL_DIM = 6
_Shape = TypeVar("_Shape")


@dataclass(frozen=True)
class PolicySpec:
    name: str
    inputs: Inputs
    action_space: ActionSpace
    hidden_dims: tuple[int, ...]
    horizon: int
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> NetworkConfig:
        # Not `find`, which would run a FILE.py that someone else's checkpoint names.
        kind = POLICIES.entries.get(self.name, {}).get("default")
        if not isinstance(kind, NetworkConfig):
            name = printable(self.name)
            raise PlugRLError(f"The checkpoint holds a {name}, and no such network is registered")
        return kind

    @staticmethod
    def for_env(config: NetworkConfig, algo: AlgorithmConfig, env: EnvDescription) -> "PolicySpec":
        space = env.actions_for(config.name, config.action_dim, _USUAL_DIM, config.is_discrete)
        name = config.name
        if name == NetworkConfig.name:
            name = CategoricalConfig.name if space.discrete else GaussianConfig.name
        if space.discrete and space.shape:
            raise env.misfit(name, "it chooses one discrete action at a time")
        if not _suits(kind := POLICIES.find(name)["default"], space):
            raise env.misfit(name, _alternatives(space))
        if space.discrete and getattr(config, "init_log_std", None) is not None:
            raise env.misfit(name, "only continuous actions have a --policy.init-log-std")
        image_keys = config.image_keys if algo.takes_images else config.image_keys or ()
        inputs = Inputs(
            _chosen(env.inputs.states, config.state_keys, "state", env),
            _chosen(env.inputs.images, image_keys, "image", env),
        )
        if not algo.takes_images and (inputs.images or not inputs.state_size):
            raise Refusal(f"{_states_only(algo)}, and {env.name} has {env.inputs}")
        if not (inputs.state_size or inputs.images):
            raise Refusal(f"{name} would see nothing of {env.name}, which has {env.inputs}")
        if config.obs_dim not in (None, inputs.state_size):
            raise Refusal(
                f"{name} does not fit {env.name}, which has {inputs}: "
                f"the server has --policy.obs-dim {config.obs_dim}"
            )
        _require_buildable(inputs, space, env)
        choices = config.hidden_dims, algo.usual_hidden_dims, kind.usual_hidden_dims
        hidden_dims = next((x for x in choices if x is not None), (64, 64) if inputs.states else ())
        options = {
            key: usual if getattr(config, key) is None else getattr(config, key)
            for key, usual in kind.usual_options.items()
        }
        return PolicySpec(name, inputs, space, hidden_dims, config.action_horizon or 1, options)

    def check_env(self, env: EnvDescription) -> None:
        if env.action_space not in (None, self.action_space):
            raise env.misfit(self.name, f"the policy gives {self.action_space}")

    def check_flags(self, config: NetworkConfig, algo: AlgorithmConfig, source: object) -> None:
        """Refuse flags that a saved policy contradicts."""
        if not algo.fits(self.kind):
            raise PlugRLError(
                f"{source} holds a {self.name}, which {algo.name} cannot train; "
                f"use {_trainers(self.kind)}"
            )
        if config.name not in (self.name, NetworkConfig.name):
            raise PlugRLError(f"{source} holds a {self.name}, not a {config.name}")
        if self.inputs.images and not algo.takes_images:
            raise PlugRLError(f"{_states_only(algo)}, and the policy in {source} sees images")
        saved: dict[str, Any] = {
            **self.options,
            "obs_dim": self.inputs.state_size,
            "action_dim": self.action_space.dim,
            "action_horizon": self.horizon,
            "hidden_dims": self.hidden_dims,
            "state_keys": tuple(self.inputs.states),
            "image_keys": tuple(self.inputs.images),
        }
        for key, value in saved.items():
            if (given := getattr(config, key, None)) not in (None, value):
                flag = f"--policy.{key.replace('_', '-')}"
                raise PlugRLError(f"{source} was saved with {flag} {value}, not {given}")


def _suits(policy: object, space: ActionSpace) -> bool:
    if not isinstance(policy, NetworkConfig) or policy.is_discrete != space.discrete:
        return False
    return not policy.is_bounded or bool(space.bounded().all())


def _trainers(policy: NetworkConfig) -> str:
    return ALGORITHMS.names(lambda algo: algo.trains and algo.fits(policy))


def _alternatives(space: ActionSpace) -> str:
    pairs = [
        f"{name} ({_trainers(policy)})"
        for name, variants in POLICIES.entries.items()
        if _suits(policy := variants["default"], space)
    ]
    return f"such actions go with {' or '.join(pairs)}"


def _states_only(algo: AlgorithmConfig) -> str:
    others = ALGORITHMS.names(lambda other: other.trains and other.takes_images)
    return f"{algo.name} learns from states alone, unlike {others}"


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

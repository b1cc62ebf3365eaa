"""`gaussian-policy` and `categorical-policy`: pure functions over their weights."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_server.policy.base import STATE
from plugrl_server.policy.distributions import Categorical, Gaussian
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.networks import CNN_FEATURES, Tensors, cnn, init_cnn, init_mlp, mlp
from plugrl_server.policy.spec import PolicySpec

_MAX_NORMALIZED = 10.0
_IMAGES_AT_ONCE = 256


class Weights(NamedTuple):
    params: Tensors
    moments: Moments
    """Of the states."""


class ActorCritic:
    """Separate actor and critic MLPs, over the normalised states and the features of shared CNNs.

    Images of one size are stacked along their channels, and go through one CNN.
    """

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        space = spec.action_space
        self._distribution = Categorical(space) if space.discrete else Gaussian(space)
        self._stacks: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
        for key, shape in spec.inputs.images.items():
            self._stacks[shape[:2]].append(key)

    def init(self, seed: int, log_std: float = 0.0) -> Weights:
        spec, rng = self.spec, np.random.default_rng(seed)
        params = self._distribution.init(log_std)
        for index, (size, keys) in enumerate(self._stacks.items()):
            channels = sum(spec.inputs.images[key][2] for key in keys)
            params |= init_cnn(rng, f"cnn{index}", (*size, channels))
        sizes = (spec.inputs.state_size + CNN_FEATURES * len(self._stacks), *spec.hidden_dims)
        params |= init_mlp(rng, "actor", (*sizes, spec.horizon * self._distribution.outputs), 0.01)
        params |= init_mlp(rng, "critic", (*sizes, 1), 1.0)
        return Weights(params, Moments.empty((spec.inputs.state_size,)))

    def normalize(self, moments: Moments, inputs: Tensors) -> Tensors:
        if STATE not in inputs:
            return inputs
        state = (inputs[STATE] - moments.mean) / moments.deviation()
        return inputs | {STATE: state.clip(-_MAX_NORMALIZED, _MAX_NORMALIZED)}

    def observe(self, moments: Moments, inputs: Tensors) -> Moments:
        return moments.including(inputs[STATE]) if STATE in inputs else moments

    def act(
        self, weights: Weights, inputs: Tensors, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        """The env's actions `[n, horizon, *shape]`, and what an update needs to know of them."""
        params, distribution = weights.params, self._distribution
        out = self._actor(params, self._encode(params, self.normalize(weights.moments, inputs)))
        action = distribution.mode(out) if deterministic else distribution.sample(params, out, keys)
        notes = {"action": action, "log_prob": distribution.log_prob(params, out, action)}
        return distribution.to_env(action), notes

    def assess(
        self, params: Tensors, normalized: Tensors, action: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Log-probability and entropy `[n, horizon]`, and value `[n]`."""
        features, distribution = self._encode(params, normalized), self._distribution
        out = self._actor(params, features)
        value = mlp(params, "critic", features)[:, 0]
        return distribution.log_prob(params, out, action), distribution.entropy(params, out), value

    def values(self, params: Tensors, normalized: Tensors) -> jax.Array:
        def critic(rows: Tensors) -> jax.Array:
            return mlp(params, "critic", self._encode(params, rows))[:, 0]

        if not self._stacks:
            return critic(normalized)
        # The activations of a whole buffer of images would not fit in memory.
        return jax.lax.map(
            lambda row: critic(jax.tree.map(lambda x: x[None], row))[0],
            normalized,
            batch_size=_IMAGES_AT_ONCE,
        )

    def _encode(self, params: Tensors, normalized: Tensors) -> jax.Array:
        parts = [normalized[STATE]] if STATE in normalized else []
        for index, keys in enumerate(self._stacks.values()):
            stack = jnp.concatenate([normalized[f"image/{key}"] for key in keys], axis=-1)
            parts.append(cnn(params, f"cnn{index}", stack))
        return jnp.concatenate(parts, axis=-1)

    def _actor(self, params: Tensors, features: jax.Array) -> jax.Array:
        return mlp(params, "actor", features).reshape(len(features), self.spec.horizon, -1)

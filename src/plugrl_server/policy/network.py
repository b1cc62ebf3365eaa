"""What the network policies share: pure functions over their weights."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_protocol.seeds import uniform
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import STATE
from plugrl_server.policy.layers import CNN_FEATURES, Tensors, cnn, init_cnn, mlp
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.spec import PolicySpec

_MAX_NORMALIZED = 10.0
_IMAGES_AT_ONCE = 256


class Weights(NamedTuple):
    params: Tensors
    """Those named `critic.*` play no part in acting."""
    moments: Moments
    """Of the states."""


class Bounds:
    """Maps -1 and 1 to the bounds of a continuous action, where it has them."""

    def __init__(self, space: ActionSpace) -> None:
        self._shape, scaled = space.shape, space.bounded().ravel()
        low, high = (bound.ravel() for bound in space.bounds())
        start, stop = np.where(scaled, low, -1), np.where(scaled, high, 1)
        self._centre, self._reach, self._low, self._high = np.array(
            [(start + stop) / 2, (stop - start) / 2, low, high], np.float32
        )

    def to_env(self, action: Any) -> Any:
        """`[n, horizon, size]` to `[n, horizon, *shape]`. What is out of bounds is clipped."""
        inside = (self._centre + self._reach * action).clip(self._low, self._high)
        return inside.reshape(*action.shape[:2], *self._shape)

    def from_env(self, action: Any) -> Any:
        flat = action.reshape(*action.shape[:2], -1)
        return (flat - self._centre) / np.where(self._reach > 0, self._reach, 1)


def normal(keys: jax.Array, *shape: int) -> jax.Array:
    """Standard normal `[n, *shape]`, each row a function of its key."""
    noise = math.sqrt(2) * jax.lax.erf_inv(2 * uniform(keys, math.prod(shape)) - 1)
    return noise.reshape(-1, *shape)


class Network:
    """Its heads see the normalised states beside the features of CNNs, which they share.

    Images of one size are stacked along their channels, and go through one CNN.
    """

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self._stacks: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
        for key, shape in spec.inputs.images.items():
            self._stacks[shape[:2]].append(key)
        self.feature_size = spec.inputs.state_size + CNN_FEATURES * len(self._stacks)

    def init_heads(self, rng: np.random.Generator, config: Any) -> Tensors:
        """`config` is None where only the shapes matter."""
        raise NotImplementedError

    def choose(
        self, params: Tensors, features: jax.Array, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        """The env's actions `[n, horizon, *shape]`, and what an update needs to know of them."""
        raise NotImplementedError

    def imitation_loss(
        self, params: Tensors, features: jax.Array, actions: jax.Array, keys: jax.Array
    ) -> jax.Array:
        """`[n, horizon]`, lower the better that the policy gives the env these `actions`."""
        raise NotImplementedError

    def init(self, seed: int, config: Any = None) -> Weights:
        inputs, rng = self.spec.inputs, np.random.default_rng(seed)
        params: Tensors = {}
        for index, (size, keys) in enumerate(self._stacks.items()):
            channels = sum(inputs.images[key][2] for key in keys)
            params |= init_cnn(rng, f"cnn{index}", (*size, channels))
        return Weights(params | self.init_heads(rng, config), Moments.empty((inputs.state_size,)))

    def act(
        self, weights: Weights, inputs: Tensors, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        features = self.encode(weights.params, self.normalize(weights.moments, inputs))
        return self.choose(weights.params, features, keys, deterministic)

    def normalize(self, moments: Moments, inputs: Tensors) -> Tensors:
        if STATE not in inputs:
            return inputs
        state = (inputs[STATE] - moments.mean) / moments.deviation()
        return inputs | {STATE: state.clip(-_MAX_NORMALIZED, _MAX_NORMALIZED)}

    def observe(self, moments: Moments, inputs: Tensors) -> Moments:
        return moments.including(inputs[STATE]) if STATE in inputs else moments

    def encode(self, params: Tensors, normalized: Tensors) -> jax.Array:
        parts = [normalized[STATE]] if STATE in normalized else []
        for index, keys in enumerate(self._stacks.values()):
            stack = jnp.concatenate([normalized[f"image/{key}"] for key in keys], axis=-1)
            parts.append(cnn(params, f"cnn{index}", stack))
        return jnp.concatenate(parts, axis=-1)

    def value(self, params: Tensors, features: jax.Array) -> jax.Array:
        return mlp(params, "critic", features)[:, 0]

    def encode_all(self, params: Tensors, normalized: Tensors) -> jax.Array:
        """For a whole buffer, whose images' activations would not fit in memory at once."""
        if not self._stacks:
            return self.encode(params, normalized)
        return jax.lax.map(
            lambda row: self.encode(params, jax.tree.map(lambda x: x[None], row))[0],
            normalized,
            batch_size=_IMAGES_AT_ONCE,
        )

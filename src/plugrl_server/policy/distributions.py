"""The action distributions. `out` is the actor's output, `[n, horizon, outputs]`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_protocol.seeds import uniform
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.networks import Tensors

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
# Bounds further apart than this stand for "no bound", not for the scale of an action.
_WIDEST_SCALE = 1e6


class Gaussian:
    """A diagonal Gaussian whose deviation is learnt, and does not depend on the observation."""

    def __init__(self, space: ActionSpace) -> None:
        self.outputs, self._shape = space.size, space.shape
        low, high = (bound.ravel() for bound in space.bounds())
        scaled = high - low < _WIDEST_SCALE
        start, stop = np.where(scaled, low, -1), np.where(scaled, high, 1)
        self._centre, self._reach, self._low, self._high = np.array(
            [(start + stop) / 2, (stop - start) / 2, low, high], np.float32
        )

    def init(self, log_std: float) -> Tensors:
        return {"actor.log_std": np.full(self.outputs, log_std, np.float32)}

    def sample(self, params: Tensors, out: jax.Array, keys: jax.Array) -> jax.Array:
        noise = math.sqrt(2) * jax.lax.erf_inv(2 * uniform(keys, out[0].size) - 1)
        return out + jnp.exp(params["actor.log_std"]) * noise.reshape(out.shape)

    def mode(self, out: jax.Array) -> jax.Array:
        return out

    def log_prob(self, params: Tensors, out: jax.Array, action: jax.Array) -> jax.Array:
        log_std = params["actor.log_std"]
        z = (action - out) * jnp.exp(-log_std)
        return -(0.5 * z * z + log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self, params: Tensors, out: jax.Array) -> jax.Array:
        return jnp.full(out.shape[:2], (params["actor.log_std"] + 0.5 + _HALF_LOG_TAU).sum())

    def to_env(self, action: jax.Array) -> jax.Array:
        """-1 and 1 become the env's bounds, and what lies beyond them is clipped."""
        inside = jnp.clip(self._centre + self._reach * action, self._low, self._high)
        return inside.reshape(*action.shape[:2], *self._shape)


class Categorical:
    def __init__(self, space: ActionSpace) -> None:
        self.outputs, self._first = space.dim, int(space.bounds()[0])

    def init(self, log_std: float) -> Tensors:
        return {}

    def sample(self, params: Tensors, out: jax.Array, keys: jax.Array) -> jax.Array:
        # Inverting the CDF takes one random number for an action, not one for each choice.
        mass = jnp.cumsum(jnp.exp(out - out.max(-1, keepdims=True)), axis=-1)
        point = uniform(keys, out.shape[1]) * mass[..., -1]
        return (mass[..., :-1] < point[..., None]).sum(-1)

    def mode(self, out: jax.Array) -> jax.Array:
        return out.argmax(-1)

    def log_prob(self, params: Tensors, out: jax.Array, action: jax.Array) -> jax.Array:
        chosen = action[..., None] == jnp.arange(self.outputs)
        return jnp.sum(jax.nn.log_softmax(out), axis=-1, where=chosen)

    def entropy(self, params: Tensors, out: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(out)
        return -(jnp.exp(log_p) * log_p).sum(-1)

    def to_env(self, action: jax.Array) -> jax.Array:
        return action + self._first

"""The action distributions. `out` is the actor's output, `[n, horizon, outputs]`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_protocol.seeds import uniform
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.network import Bounds, normal

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def log_density(x: jax.Array, mean: jax.Array, log_std: jax.Array) -> jax.Array:
    z = (x - mean) * jnp.exp(-log_std)
    return -(0.5 * z * z + log_std + _HALF_LOG_TAU)


class Gaussian(Bounds):
    """A diagonal Gaussian whose deviation is learnt, and does not depend on the observation."""

    def __init__(self, space: ActionSpace) -> None:
        super().__init__(space)
        self.outputs = space.size

    def init(self, log_std: float) -> Tensors:
        return {"actor.log_std": np.full(self.outputs, log_std, np.float32)}

    def sample(self, params: Tensors, out: jax.Array, keys: jax.Array) -> jax.Array:
        return out + jnp.exp(params["actor.log_std"]) * normal(keys, *out.shape[1:])

    def mode(self, out: jax.Array) -> jax.Array:
        return out

    def log_prob(self, params: Tensors, out: jax.Array, action: jax.Array) -> jax.Array:
        return log_density(action, out, params["actor.log_std"]).sum(-1)

    def entropy(self, params: Tensors, out: jax.Array) -> jax.Array:
        return jnp.full(out.shape[:2], (params["actor.log_std"] + 0.5 + _HALF_LOG_TAU).sum())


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

    def from_env(self, action: jax.Array) -> jax.Array:
        return action - self._first

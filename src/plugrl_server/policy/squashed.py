"""`sac-policy`: ReLU MLPs for a tanh-squashed Gaussian and two critics. A chunk is one action."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_server.policy.distributions import log_density
from plugrl_server.policy.layers import Tensors, init_mlp, mlp
from plugrl_server.policy.network import Bounds, Network, normal
from plugrl_server.policy.spec import PolicySpec

_CRITICS = ("critic.q0", "critic.q1")
_LOG_STD_LOW, _LOG_STD_HIGH = -5, 2


class Squashed(Network):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self._bounds, self.action_size = (
            Bounds(spec.action_space),
            spec.horizon * spec.action_space.size,
        )

    def init_heads(self, rng: np.random.Generator, config: Any) -> Tensors:
        features, size, hidden = self.feature_size, self.action_size, self.spec.hidden_dims
        params = init_mlp(rng, "actor", (features, *hidden, 2 * size), 0.1, gain=1.0)
        for name in _CRITICS:
            params |= init_mlp(rng, name, (features + size, *hidden, 1), 0.1, gain=1.0)
        return params

    def choose(
        self, params: Tensors, features: jax.Array, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        action, _ = self.sample(
            params, features, normal(keys, self.action_size) * (not deterministic)
        )
        return self.to_env(action), {"action": action}

    def to_env(self, action: Any) -> Any:
        return self._bounds.to_env(action.reshape(len(action), self.spec.horizon, -1))

    def sample(
        self, params: Tensors, features: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Actions `[n, size]` from -1 to 1, and their log-probabilities.

        log p = log N(u) - log(1 - tanh(u)^2),    the last being 2 (log 2 - u - softplus(-2 u))
        """
        mean, spread = jnp.split(mlp(params, "actor", features, jax.nn.relu), 2, axis=1)
        log_std = _LOG_STD_LOW + (_LOG_STD_HIGH - _LOG_STD_LOW) * (jnp.tanh(spread) + 1) / 2
        u = mean + jnp.exp(log_std) * noise
        squash = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
        return jnp.tanh(u), (log_density(u, mean, log_std) - squash).sum(1)

    def q_values(self, params: Tensors, features: jax.Array, action: jax.Array) -> jax.Array:
        """`[2, n]`."""
        pair = jnp.concatenate([features, action], axis=1)
        return jnp.stack([mlp(params, name, pair, jax.nn.relu)[:, 0] for name in _CRITICS])

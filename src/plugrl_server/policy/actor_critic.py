"""`gaussian-policy` and `categorical-policy`: separate tanh MLPs for the actor and the critic."""

from typing import Any

import jax
import numpy as np

from plugrl_server.policy.distributions import Categorical, Gaussian
from plugrl_server.policy.layers import Tensors, init_mlp, mlp
from plugrl_server.policy.network import Network
from plugrl_server.policy.spec import PolicySpec


class ActorCritic(Network):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        space = spec.action_space
        self._distribution = Categorical(space) if space.discrete else Gaussian(space)

    def init_heads(self, rng: np.random.Generator, config: Any) -> Tensors:
        spec, sizes = self.spec, (self.feature_size, *self.spec.hidden_dims)
        params = self._distribution.init(getattr(config, "init_log_std", None) or 0.0)
        params |= init_mlp(rng, "actor", (*sizes, spec.horizon * self._distribution.outputs), 0.01)
        return params | init_mlp(rng, "critic", (*sizes, 1), 1.0)

    def choose(
        self, params: Tensors, features: jax.Array, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        distribution, out = self._distribution, self._actor(params, features)
        action = distribution.mode(out) if deterministic else distribution.sample(params, out, keys)
        notes = {"action": action, "log_prob": distribution.log_prob(params, out, action)}
        return distribution.to_env(action), notes

    def assess(
        self, params: Tensors, features: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The log-probability of a noted `action`, and the entropy, both `[n, horizon]`."""
        distribution, out = self._distribution, self._actor(params, features)
        return distribution.log_prob(params, out, action), distribution.entropy(params, out)

    def imitation_loss(
        self, params: Tensors, features: jax.Array, actions: jax.Array, keys: jax.Array
    ) -> jax.Array:
        return -self.assess(params, features, self._distribution.from_env(actions))[0]

    def _actor(self, params: Tensors, features: jax.Array) -> jax.Array:
        return mlp(params, "actor", features).reshape(len(features), self.spec.horizon, -1)

"""Proximal policy optimisation (Schulman et al., 2017). The rest is in `on_policy`."""

import jax
import jax.numpy as jnp

from plugrl_server.algorithm.on_policy import Comparison, OnPolicy
from plugrl_server.policy.layers import Tensors


class PPO(OnPolicy):
    def compare(
        self, params: Tensors, features: jax.Array, notes: Tensors, ran: jax.Array, part: jax.Array
    ) -> Comparison:
        log_prob, entropy = self.policy.assess(params, features, notes["action"])
        log_ratio = jnp.sum(log_prob - notes["log_prob"], axis=1, where=ran)
        return Comparison(log_ratio, entropy=jnp.sum(entropy, axis=1, where=ran))

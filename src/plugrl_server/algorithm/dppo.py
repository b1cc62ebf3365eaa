"""Diffusion policy policy optimisation (Ren et al., 2024). The rest is in `on_policy`.

Each of the last K' denoising steps is a Gaussian, and so an action with an exact likelihood. For
step j of those:

    log p = mean over the numbers that the env ran of the log density, clipped to [-5, 2]
    A_j   = A gamma_denoising^(K' - 1 - j)
"""

import jax
import jax.numpy as jnp

from plugrl_server.algorithm.on_policy import Comparison, OnPolicy
from plugrl_server.policy.layers import Tensors


class DPPO(OnPolicy):
    @property
    def parts(self) -> int:  # type: ignore[override]
        return self.policy.trained_steps

    def compare(
        self, params: Tensors, features: jax.Array, notes: Tensors, ran: jax.Array, part: jax.Array
    ) -> Comparison:
        rows, chain, to_go = jnp.arange(len(part)), notes["chain"], self.parts - 1 - part
        x, after = chain[rows, part], chain[rows, part + 1]
        log_prob = self.policy.log_prob(params, features, x, after, to_go)
        log_ratio = jnp.mean(log_prob - notes["log_prob"][rows, part], axis=1, where=ran)
        return Comparison(log_ratio, weight=self.config.gamma_denoising**to_go)

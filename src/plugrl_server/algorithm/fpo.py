"""Flow policy optimisation (McAllister et al., 2025). The rest is in `on_policy`.

A flow has no cheap likelihood, so the fall in an action's flow-matching loss stands in for it:

    ratio = exp(old loss - new loss)

Both losses are means over the same few pairs of noise and time, fixed for each action.
"""

import jax
import jax.numpy as jnp

from plugrl_server.algorithm.on_policy import Comparison, OnPolicy
from plugrl_server.policy.layers import Tensors

_LARGEST_EXPONENT = 3.0


class FPO(OnPolicy):
    def prepare(self, params: Tensors, features: jax.Array, notes: Tensors) -> Tensors:
        noise, time = self.policy.draw_pairs(notes["key"], self.config.samples_per_action)
        loss = self.policy.matching_loss(params, features, notes["action"], noise, time)
        return {"noise": noise, "time": time, "loss": loss}

    def compare(
        self, params: Tensors, features: jax.Array, notes: Tensors, ran: jax.Array, part: jax.Array
    ) -> Comparison:
        pairs = notes["noise"], notes["time"]
        loss = self.policy.matching_loss(params, features, notes["action"], *pairs)
        fall = jnp.mean(notes["loss"] - loss, axis=1, where=ran)
        return Comparison(fall.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))

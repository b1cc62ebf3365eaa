"""What the flow and the diffusion policy share: an MLP of features, a noisy chunk and a time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_server.policy.layers import Tensors, init_mlp, mlp
from plugrl_server.policy.network import Bounds, Network
from plugrl_server.policy.spec import PolicySpec

_FREQUENCIES = np.array([1, 2, 4, 8], np.float32)


class Denoiser(Network):
    heads: tuple[str, ...] = ("actor",)

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.bounds, self.chunk = Bounds(spec.action_space), (spec.horizon, spec.action_space.size)

    def init_heads(self, rng: np.random.Generator, config: Any) -> Tensors:
        size, hidden = self.chunk[0] * self.chunk[1], self.spec.hidden_dims
        params = init_mlp(rng, "critic", (self.feature_size, *hidden, 1), 1.0)
        for head in self.heads:
            inputs = self.feature_size + size + 2 * len(_FREQUENCIES)
            params |= init_mlp(rng, head, (inputs, *hidden, size), 0.01)
        return params

    def predict(
        self, params: Tensors, features: jax.Array, x: jax.Array, time: Any, head: str = "actor"
    ) -> jax.Array:
        """From `[n, features]`, `[n, horizon, size]` and times from 0 to 1, the shape of `x`."""
        angles = jnp.broadcast_to(time, len(x))[:, None] * _FREQUENCIES
        inputs = [features, x.reshape(len(x), -1), jnp.cos(angles), jnp.sin(angles)]
        return mlp(params, head, jnp.concatenate(inputs, axis=1), jax.nn.silu).reshape(x.shape)

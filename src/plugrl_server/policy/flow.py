"""`fpo-policy`: noise at time 1 flows to an action at time 0, of which the env gets the tanh."""

import jax
import jax.numpy as jnp

from plugrl_protocol.seeds import mix, uniform
from plugrl_server.policy.denoiser import Denoiser
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.network import normal

_NEAR_ONE = 0.98


class Flow(Denoiser):
    @property
    def steps(self) -> int:
        return self.spec.options["flow_steps"]

    def choose(
        self, params: Tensors, features: jax.Array, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        def euler(step: jax.Array, x: jax.Array) -> jax.Array:
            return x - self.predict(params, features, x, 1 - step / self.steps) / self.steps

        noise = normal(keys, *self.chunk) * (not deterministic)
        action = jax.lax.fori_loop(0, self.steps, euler, noise)
        return self.bounds.to_env(jnp.tanh(action)), {"action": action, "key": keys}

    def draw_pairs(self, keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Noise `[n, count, horizon, size]`, and times `[n, count]` among those of the steps."""
        time = jnp.ceil(uniform(mix(~keys), count) * self.steps) / self.steps
        return normal(mix(keys), count, *self.chunk), time

    def matching_loss(
        self,
        params: Tensors,
        features: jax.Array,
        action: jax.Array,
        noise: jax.Array,
        time: jax.Array,
    ) -> jax.Array:
        """`[n, horizon]`: the mean square error of the noise e that the velocity v implies.

        x = t e + (1 - t) action;    error = x + (1 - t) v(x, t) - e
        """
        t, count = time[:, :, None, None], time.shape[1]
        x = t * noise + (1 - t) * action[:, None]
        flat = x.reshape(-1, *self.chunk), time.ravel()
        velocity = self.predict(params, features.repeat(count, axis=0), *flat).reshape(x.shape)
        return jnp.square(x + (1 - t) * velocity - noise).mean((1, 3))

    def imitation_loss(
        self, params: Tensors, features: jax.Array, actions: jax.Array, keys: jax.Array
    ) -> jax.Array:
        """The velocity's own error, since the noise's would leave the first step untrained."""
        action = jnp.arctanh(self.bounds.from_env(actions).clip(-_NEAR_ONE, _NEAR_ONE))
        noise, time = (x[:, 0] for x in self.draw_pairs(keys, 1))
        x = action + time[:, None, None] * (noise - action)
        return jnp.square(self.predict(params, features, x, time) - (noise - action)).mean(2)

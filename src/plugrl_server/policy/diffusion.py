"""`dppo-policy`: DDPM on a cosine schedule. Level k is noisier than level k - 1.

x0      = clip((x_k - sqrt(1 - abar_k) eps(x_k, k)) / sqrt(abar_k), -1, 1)
x_(k-1) ~ N(the posterior's mean given x0 and x_k, max(its deviation, 0.1)^2)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_protocol.seeds import mix, uniform
from plugrl_server.policy.denoiser import Denoiser
from plugrl_server.policy.distributions import log_density
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.network import normal
from plugrl_server.policy.spec import PolicySpec

_LEAST_DEVIATION = 0.1


def schedule(steps: int) -> np.ndarray:
    """By level: sqrt(abar), sqrt(1 - abar), the mean's weights on x0 and x_k, and the deviation."""
    curve = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    beta = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
    abar = np.cumprod(1 - beta)
    before = np.concatenate([[1], abar[:-1]])
    on_clean, on_noisy = beta * np.sqrt(before), (1 - before) * np.sqrt(1 - beta)
    deviation = np.maximum(np.sqrt(beta * (1 - before) / (1 - abar)), _LEAST_DEVIATION)
    columns = (
        np.sqrt(abar),
        np.sqrt(1 - abar),
        on_clean / (1 - abar),
        on_noisy / (1 - abar),
        deviation,
    )
    return np.array(columns, np.float32)


class Diffusion(Denoiser):
    """Levels that DPPO does not train have a head of their own, so that they do not drift."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.steps: int = spec.options["denoising_steps"]
        self.trained_steps: int = min(spec.options["trained_steps"], self.steps)
        self.heads = ("actor", "early")[: 1 + (self.trained_steps < self.steps)]
        self._schedule = schedule(self.steps)

    def choose(
        self, params: Tensors, features: jax.Array, keys: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Tensors]:
        noise = normal(keys, self.steps + 1, *self.chunk).swapaxes(0, 1) * (not deterministic)

        def denoise(x: jax.Array, levels: np.ndarray, head: str) -> tuple[jax.Array, Any]:
            def step(x: jax.Array, level: Any) -> tuple[jax.Array, Any]:
                mean, deviation = self.posterior(params, features, x, level, head)
                after = mean + deviation * noise[level]
                return after, (x, _log_prob(after, mean, deviation))

            return jax.lax.scan(step, x, levels[::-1])

        x, levels = noise[-1], np.arange(self.steps)
        if "early" in self.heads:
            x, _ = denoise(x, levels[self.trained_steps :], "early")
        x, (chain, log_prob) = denoise(x, levels[: self.trained_steps], "actor")
        chain = jnp.concatenate([chain, x[None]])
        notes = {"chain": chain.swapaxes(0, 1), "log_prob": log_prob.swapaxes(0, 1)}
        return self.bounds.to_env(x), notes

    def posterior(
        self, params: Tensors, features: jax.Array, x: jax.Array, level: Any, head: str = "actor"
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and the deviation of the next `x`."""
        signal, spread, on_clean, on_noisy, deviation = self._at(level)
        noise = self._noise(params, features, x, level, head)
        return on_clean * ((x - spread * noise) / signal).clip(-1, 1) + on_noisy * x, deviation

    def log_prob(
        self, params: Tensors, features: jax.Array, x: jax.Array, after: jax.Array, level: jax.Array
    ) -> jax.Array:
        """Of the step from `x` at `level` to `after`, `[n, horizon]`."""
        return _log_prob(after, *self.posterior(params, features, x, level))

    def imitation_loss(
        self, params: Tensors, features: jax.Array, actions: jax.Array, keys: jax.Array
    ) -> jax.Array:
        level = (uniform(mix(keys), 1)[:, 0] * self.steps).astype(int)
        (signal, spread, *_), noise = self._at(level), normal(keys, *self.chunk)
        x = signal * self.bounds.from_env(actions) + spread * noise
        guesses = [self._noise(params, features, x, level, head) for head in self.heads]
        guess = jnp.where((level < self.trained_steps)[:, None, None], guesses[0], guesses[-1])
        return jnp.square((guess - noise) / signal).mean(2)

    def _noise(
        self, params: Tensors, features: jax.Array, x: jax.Array, level: Any, head: str
    ) -> jax.Array:
        """eps, from a predicted velocity (Salimans and Ho, 2022).

        Predicted directly, its error at the noisiest level would reach x0 two hundred times larger.
        """
        signal, spread, *_ = self._at(level)
        velocity = self.predict(params, features, x, (level + 1) / self.steps, head)
        return spread * x + signal * velocity

    def _at(self, level: Any) -> jax.Array:
        return jnp.asarray(self._schedule)[:, level, None, None]


def _log_prob(x: jax.Array, mean: jax.Array, deviation: jax.Array) -> jax.Array:
    return log_density(x, mean, jnp.log(deviation)).clip(-5, 2).mean(2)

"""A running mean and variance."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Moments(NamedTuple):
    mean: Any
    variance: Any
    samples: Any

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Moments":
        """Leaves values as they are until it has seen some."""
        return Moments(np.zeros(shape, np.float32), np.ones(shape, np.float32), np.float32(0))

    def including(self, batch: Any) -> "Moments":
        """Merge in the rows of `batch`."""
        return self.merged(Moments(batch.mean(0), batch.var(0), len(batch)))

    def merged(self, other: "Moments") -> "Moments":
        """By the formula of Chan et al."""
        samples = self.samples + other.samples
        share, gap = other.samples / samples, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap * gap) + share * other.variance
        return Moments(self.mean + share * gap, variance, samples)

    def deviation(self) -> jax.Array:
        return jnp.sqrt(self.variance + 1e-8)

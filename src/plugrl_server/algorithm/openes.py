"""The evolution strategy of Salimans et al. (2017): Adam on a gradient from ranked returns."""

import jax
import numpy as np
import optax

from plugrl_server.algorithm.evolution import Mirrored
from plugrl_server.algorithm.evolution_algorithm import OpenESConfig
from plugrl_server.policy.model import Model


def centred_ranks(fitness: np.ndarray) -> np.ndarray:
    """From -0.5 for the worst to 0.5 for the best. Ties share their mean rank."""
    ordered = np.sort(fitness)
    ranks = (ordered.searchsorted(fitness, "left") + ordered.searchsorted(fitness, "right") - 1) / 2
    return ranks / (len(fitness) - 1) - 0.5


def gradient(directions: np.ndarray, fitness: np.ndarray, sigma: float) -> np.ndarray:
    """The sum over pairs of (rank+ - rank-) direction / (members sigma)."""
    plus, minus = centred_ranks(fitness).reshape(2, -1)
    return (plus - minus) @ directions / (len(fitness) * sigma)


class OpenES(Mirrored):
    def __init__(self, config: OpenESConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        adam = optax.adam(config.learning_rate)
        self.state, self._adam = adam.init(self.centre), jax.jit(adam.update)

    def tell(self, members: np.ndarray, fitness: np.ndarray) -> np.ndarray:
        config, centre = self.config, self.centre
        downhill = config.weight_decay * centre - gradient(self.directions, fitness, config.sigma)
        change, self.state = self._adam(downhill.astype(np.float32), self.state)
        return centre + np.asarray(change)

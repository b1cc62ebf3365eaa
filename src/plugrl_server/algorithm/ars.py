"""Augmented random search (Mania et al., 2018)."""

import numpy as np

from plugrl_server.algorithm.evolution import Mirrored


def step(directions: np.ndarray, fitness: np.ndarray, top: int) -> np.ndarray:
    """The sum over the `top` pairs of (F+ - F-) direction / (top x the deviation of their returns).

    Pairs are ranked by their better member.
    """
    pairs = fitness.reshape(2, -1)
    best = np.argsort(-pairs.max(0), kind="stable")[:top]
    plus, minus = chosen = pairs[:, best]
    return (plus - minus) @ directions[best] / (top * (chosen.std() or 1))


class ARS(Mirrored):
    def tell(self, members: np.ndarray, fitness: np.ndarray) -> np.ndarray:
        top = self.config.top_directions or max(len(members) // 4, 1)
        return self.centre + self.config.learning_rate * step(self.directions, fitness, top)

"""CMA-ES (Hansen, 2016), from the `cmaes` library."""

from typing import Any

import cmaes
import numpy as np

from plugrl_server.algorithm.evolution import Evolution
from plugrl_server.algorithm.evolution_algorithm import CMAConfig
from plugrl_server.policy.model import Model

_MOST_FOR_FULL = 2000
"""Weights. Beyond, only the diagonal of the covariance is adapted."""
# The library offers only pickling, so its state is taken from these attributes.
_STATE = ("_mean", "_sigma", "_C", "_p_sigma", "_pc", "_g")


class CMAES(Evolution):
    def __init__(self, config: CMAConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self.state = _state_of(self._new(0))

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        self._search = search = self._new(int(rng.integers(2**32)))
        vars(search).update({name: np.array(x)[()] for name, x in self.state.items()})
        return np.array([search.ask() for _ in range(self.config.population_size)])

    def tell(self, members: np.ndarray, fitness: np.ndarray) -> np.ndarray:
        # A ranking of ties is noise, under which sigma drifts. And the library minimises.
        if np.ptp(fitness):
            self._search.tell(list(zip(members, -fitness, strict=True)))
            self.state = _state_of(self._search)
        return self.state["_mean"]

    def _new(self, seed: int) -> Any:
        centre, config = self.centre.astype(np.float64), self.config
        kind = cmaes.CMA if len(centre) <= _MOST_FOR_FULL else cmaes.SepCMA
        return kind(centre, config.sigma, seed=seed, population_size=config.population_size)


def _state_of(search: Any) -> dict[str, np.ndarray]:
    return {name: np.array(getattr(search, name)) for name in _STATE}

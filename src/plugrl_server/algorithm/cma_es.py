"""CMA-ES (Hansen, 2016), from the `cmaes` library."""

from typing import Any

import cmaes
import numpy as np
import threadpoolctl

from plugrl_server.algorithm.evolution import Evolution
from plugrl_server.algorithm.evolution_algorithm import CMAConfig
from plugrl_server.policy.model import Model

_MOST_WEIGHTS, _USUAL_MEMBERS = 1000, 128
"""Beyond, only the diagonal is adapted, as the library builds two matrices for each member."""
# The library offers only pickling, so its state is taken from these attributes.
_STATE = ("_mean", "_sigma", "_C", "_p_sigma", "_pc", "_g")


class CMAES(Evolution):
    def __init__(self, config: CMAConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self.state = _state_of(self._new())
        # Beside busy envs, BLAS's threads make a generation's decompositions five times slower.
        threadpoolctl.threadpool_limits(1, "blas")

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        # Drawn here, as the library's own `ask` multiplies two whole matrices for each member.
        mean, sigma, covariance = (self.state[name] for name in ("_mean", "_sigma", "_C"))
        count = self.config.population_size
        if covariance.ndim == 1:
            return rng.normal(mean, sigma * np.sqrt(covariance), (count, len(mean)))
        noise = rng.multivariate_normal(0 * mean, covariance, count, "ignore", method="eigh")
        return mean + sigma * noise

    def tell(self, members: np.ndarray, fitness: np.ndarray) -> np.ndarray:
        # A ranking of ties is noise, under which sigma drifts. And the library minimises.
        if np.ptp(fitness):
            search = self._new()
            vars(search).update({name: np.array(x)[()] for name, x in self.state.items()})
            search.tell(list(zip(members, -fitness, strict=True)))
            self.state = _state_of(search)
        return self.state["_mean"]

    def _new(self) -> Any:
        centre, config = self.centre.astype(np.float64), self.config
        crowding = max(config.population_size / _USUAL_MEMBERS, 1)
        kind = cmaes.CMA if crowding * len(centre) ** 2 <= _MOST_WEIGHTS**2 else cmaes.SepCMA
        return kind(centre, config.sigma, population_size=config.population_size)


def _state_of(search: Any) -> dict[str, np.ndarray]:
    return {name: np.array(getattr(search, name)) for name in _STATE}

"""What evolutionary algorithms share: ask for members, score them, tell. Higher is better."""

import numpy as np

from plugrl_server.algorithm.base import Jobs, Learner
from plugrl_server.algorithm.evolution_algorithm import EvolutionConfig
from plugrl_server.algorithm.generation import Generation
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.network import Weights
from plugrl_server.policy.population import Population


class Evolution(Learner):
    """A generation's members follow from the state and its number, so a resume finds them again."""

    actor: Population
    notes_actions = False

    def __init__(self, config: EvolutionConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self.actor = Population(model, config.episodes_per_member, self.notes_actions)

    @property
    def centre(self) -> np.ndarray:
        """The weights that are saved and served, as a member."""
        return self.actor.flatten(self.model.weights.params)

    def statistics(self) -> Moments:
        """Those of the states, under which the next generation plays."""
        return self.model.weights.moments

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        """`[population_size, weights]`."""
        raise NotImplementedError

    def tell(self, members: np.ndarray, fitness: np.ndarray) -> np.ndarray:
        """Returns the next centre."""
        raise NotImplementedError

    def plan(self, updates: int) -> Jobs:
        repeats = self.config.episodes_per_member
        self.rng = np.random.default_rng([self.seed, updates])
        self._members = self.ask(self.rng)
        first = updates * len(self._members) * repeats
        self.actor.load(self._members, self.statistics(), first)
        tickets = range(first, first + len(self._members) * repeats)
        return Jobs(tickets, lambda ticket: updates * repeats + ticket % repeats)

    def learn(self, batch: Generation, step: int) -> dict[str, float]:  # type: ignore[override]
        fitness, moments = self.assess(batch)
        self.serve(self.tell(self._members, fitness), moments)
        return summary_of(fitness)

    def assess(self, batch: Generation) -> tuple[np.ndarray, Moments]:
        """Each member's fitness, and the statistics with this generation's states."""
        config, moments = self.config, self.statistics()
        earned = batch.returns - config.alive_bonus * batch.lengths
        if config.normalize_observations:
            seen = Moments(batch.mean, batch.variance, batch.count)
            merged = Moments(*map(np.asarray, moments)).merged(seen)
            moments = Moments(*(np.asarray(x, np.float32) for x in merged))
        return earned.reshape(len(self._members), -1).mean(1), moments

    def serve(self, centre: np.ndarray, moments: Moments) -> None:
        layers = self.actor.unflatten(centre.astype(np.float32))
        self.model.weights = Weights(self.model.weights.params | layers, moments)


def summary_of(fitness: np.ndarray) -> dict[str, float]:
    return {"train/mean_fitness": float(fitness.mean()), "train/best_fitness": float(fitness.max())}


class Mirrored(Evolution):
    """The first half of the members lie at `centre + sigma * directions`, and the rest opposite."""

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        centre = self.centre
        self.directions = rng.standard_normal((self.config.population_size // 2, len(centre)))
        return centre + self.config.sigma * np.concatenate([self.directions, -self.directions])

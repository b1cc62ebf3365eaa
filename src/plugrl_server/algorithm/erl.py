"""Evolutionary reinforcement learning (Khadka and Tumer, 2018), with SAC as its learner.

The population's episodes fill the replay, and the learner's actor takes the place of the worst
member in each generation. What is saved and served is the best member of the last generation, or
the learner's actor if that has lately scored as well as such champions went on to. Either is
saved exactly as it played, statistics included: selection favours policies that only just succeed.
"""

from typing import Any, NamedTuple

import numpy as np

from plugrl_server.algorithm import sac
from plugrl_server.algorithm.evolution import Evolution, summary_of
from plugrl_server.algorithm.evolution_algorithm import ERLConfig
from plugrl_server.algorithm.generation import Generation
from plugrl_server.algorithm.replay import Replay
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.network import Weights

_LEAD_MEMORY = 0.7


class State(NamedTuple):
    members: np.ndarray
    """The champion comes first, and the learner's actor last."""
    params: Tensors
    """The learner's."""
    soft: sac.State
    lead: Any
    """A running mean of the champion's fitness less the learner's."""
    moments: Moments


def breed(
    members: np.ndarray, fitness: np.ndarray, config: ERLConfig, rng: np.random.Generator
) -> np.ndarray:
    """All but one of the next members: the elites, best first, and mutated tournament winners."""
    ranked = members[np.argsort(-fitness, kind="stable")]
    tournaments = len(members) - config.elites - 1, config.tournament_size
    children = ranked[rng.integers(len(members), size=tournaments).min(1)]
    mutated = rng.random(children.shape) < config.mutation_fraction
    children = children + mutated * rng.normal(0, config.sigma, children.shape)
    return np.concatenate([ranked[: config.elites], children], dtype=np.float32)


class ERL(Evolution):
    state: State
    replay: Replay
    notes_actions = True

    def __init__(self, config: ERLConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self._update = sac.SoftUpdate(config, model)
        params, centre, rng = model.weights.params, self.centre, np.random.default_rng(seed)
        noise = rng.normal(0, config.sigma, (config.population_size, len(centre)))
        noise[-1] = 0
        self.replay = self._update.replay
        members, soft = (centre + noise).astype(np.float32), self._update.init(params)
        self.state = State(members, params, soft, np.float32(0), model.weights.moments)

    def statistics(self) -> Moments:
        return self.state.moments

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        return self.state.members

    def learn(self, batch: Generation, step: int) -> dict[str, float]:  # type: ignore[override]
        assert batch.transitions is not None
        state, ratio = self.state, self.config.update_ratio
        fitness, moments = self.assess(batch)
        self.replay.add(batch.transitions)
        due = int((step + len(batch)) * ratio) - int(step * ratio)
        weights = Weights(state.params, moments)
        params, soft, metrics = self._update(weights, state.soft, due, self.rng)

        bred = breed(state.members, fitness, self.config, self.rng)
        gap = fitness[0] - fitness[-1]
        lead = np.float32(_LEAD_MEMORY * state.lead + (1 - _LEAD_MEMORY) * gap)
        members = np.vstack([bred, self.actor.flatten(params)])
        self.state = State(members, params, soft, lead, moments)
        self.serve(bred[0] if lead > 0 else state.members[-1], state.moments)
        return summary_of(fitness) | metrics | {"train/learner_fitness": float(fitness[-1])}

"""What an algorithm is given, and what it must offer."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plugrl_server.policy.base import Actor, Arrays

if TYPE_CHECKING:
    from plugrl_server.algorithm.replay import Replay
    from plugrl_server.policy.model import Model

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Transitions:
    """Finished chunks, one to a row. The rows of a slot are in the order in which they ran."""

    observation: Arrays
    notes: Arrays
    """What the policy noted when it acted, its unclipped `action` included."""
    reward: np.ndarray
    """Summed over the chunk."""
    next_observation: Arrays
    """At an ending, the episode's final observation."""
    terminated: np.ndarray
    truncated: np.ndarray
    steps: np.ndarray
    """How many actions of the chunk ran."""
    slot: np.ndarray
    """Names one env on one connection, so nothing is joined across a reconnect."""

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, rows: slice | np.ndarray) -> "Transitions":
        return Transitions.combine([self], lambda columns: columns[0][rows])

    @staticmethod
    def combine(
        parts: "Sequence[Transitions]",
        join: Callable[[list[np.ndarray]], np.ndarray] = np.concatenate,
    ) -> "Transitions":
        def field(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], dict):
                return {key: join([value[key] for value in values]) for key in values[0]}
            return join(values)

        return Transitions(*map(field, Transitions.__slots__))


class Learner:
    """Changes `model.weights`, and never an array in place, so that an update can be undone."""

    state: Any = ()
    """A tree of all the arrays, besides the weights, that the next update depends on."""
    replay: "Replay | None" = None

    def __init__(self, config: Any, model: "Model", seed: int) -> None:
        self.config, self.model, self.seed = config, model, seed
        self.actor: Actor = model
        """What acts for the envs that it learns from."""

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        """Update the policy, given the count of transitions before `batch`. Returns metrics."""
        raise NotImplementedError

    def update(self, batch: Transitions, step: int) -> dict[str, float]:
        """`learn`, unless that is interrupted, fails, or leaves something that is not finite."""
        from plugrl_server.trees import is_finite

        before, is_sound = (self.model.weights, self.state), False
        added = 0 if self.replay is None else self.replay.added
        try:
            metrics = self.learn(batch, step)
            is_sound = is_finite((self.model.weights, self.state))
        finally:
            if not is_sound:
                self.model.weights, self.state = before
                if self.replay is not None:
                    self.replay.added = added
        if not is_sound:
            _log.warning("The update at step %d was not finite, so the weights stay", step)
        return metrics if is_sound else {}

    def plan(self, updates: int) -> "Jobs | None":
        """The episodes of the next update, if it assigns them rather than take what comes."""
        return None


class Jobs(NamedTuple):
    tickets: range
    seed_number: Callable[[np.ndarray], np.ndarray]
    """Of each ticket. Episodes with the same number start alike."""


class Sleeper(Learner):
    """The updates of the `dummy` algorithm."""

    def update(self, batch: Transitions, step: int) -> dict[str, float]:
        time.sleep(self.config.fake_learn_duration_sec)
        return {}

"""What an algorithm is given, and what it must offer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from plugrl_server.policy.base import Arrays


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

    def __getitem__(self, rows: slice) -> "Transitions":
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


class Learner(Protocol):
    state: Any
    """A tree of all the arrays, besides the policy's weights, that the next update depends on."""

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        """Update the policy, given the count of transitions before `batch`. Returns metrics."""
        ...


@dataclass
class Sleeper:
    """The updates of the `dummy` algorithm."""

    seconds: float
    state: Any = None

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        time.sleep(self.seconds)
        return {}

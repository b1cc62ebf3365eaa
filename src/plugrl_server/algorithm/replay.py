"""The latest transitions, for off-policy learning."""

from typing import Any, NamedTuple

import numpy as np

from plugrl_protocol.errors import Refusal
from plugrl_server.algorithm.base import Transitions
from plugrl_server.policy.base import STATE


class Experience(NamedTuple):
    state: Any
    action: Any
    reward: Any
    terminated: Any
    next_state: Any


class Replay:
    """One row for each transition, so that sampling one touches one place in memory."""

    def __init__(self, capacity: int, state_size: int, action_size: int) -> None:
        self._edges = np.cumsum([state_size, action_size, 1, 1]).tolist()
        try:
            self._table = np.zeros((capacity, self._edges[-1] + state_size), np.float32)
        except (MemoryError, ValueError) as error:  # A stray client must not end the run.
            raise Refusal(f"The replay needs a lower --algo.buffer-size: {error}") from None
        self.added = 0
        """Setting it back makes the next rows overwrite the latest."""

    def __len__(self) -> int:
        return min(self.added, len(self._table))

    def add(self, batch: Transitions) -> None:
        states = batch.observation[STATE], batch.next_observation[STATE]
        columns = states[0], batch.notes["action"], batch.reward, batch.terminated, states[1]
        self.extend(np.column_stack(columns))

    def extend(self, rows: np.ndarray) -> None:
        rows = rows[-len(self._table) :]
        self._table[(self.added + np.arange(len(rows))) % len(self._table)] = rows
        self.added += len(rows)

    def rows(self) -> np.ndarray:
        """Oldest first."""
        return np.roll(self._table[: len(self)], -self.added, axis=0)

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # By age, so that it does not matter where the ring began after a resume.
        ages = rng.integers(len(self), size=shape)
        return self._table.take((self.added - 1 - ages) % len(self._table), 0)

    def split(self, rows: Any) -> Experience:
        a, b, c, d = self._edges
        return Experience(rows[:, :a], rows[:, a:b], rows[:, b], rows[:, c], rows[:, d:])

"""The server's account of episodes."""

from collections.abc import Callable

import numpy as np

from plugrl_protocol.common.tally import Tally
from plugrl_protocol.messages import Endings, Feedback
from plugrl_protocol.rows import grown
from plugrl_protocol.seeds import EpisodeSeeds


class Episodes:
    """Scores finished episodes. With a `limit`, only that many count, chosen as they start.

    Counting the first to finish would favour short episodes. So each counted episode holds a
    ticket, which is its id if the server assigns episodes, and gives it back if its client leaves.
    """

    def __init__(self, seed: int, limit: int | None = None, assigns: bool = False) -> None:
        self.limit, self.assigns = limit, assigns
        self.seeds_of = EpisodeSeeds(seed)
        self.finished = 0
        self.next_number = 0
        """Numbers the episodes of clients that send no seeds."""
        self._next_ticket, self._returned = 0, np.zeros(0, np.int64)
        self._seed_number: Callable[[np.ndarray], np.ndarray] = np.asarray
        self._results: list[tuple[np.ndarray, ...]] = []
        self._tally, self._judges = Tally(), False

    @property
    def are_all_taken(self) -> bool:
        return self._next_ticket == self.limit and not len(self._returned)

    def offer(self, tickets: range, seed_number: Callable[[np.ndarray], np.ndarray]) -> None:
        """Assign these episodes next. Those with the same `seed_number` share a seed."""
        self._next_ticket, self.limit, self._seed_number = tickets.start, tickets.stop, seed_number
        self._returned = self._returned[:0]

    def seeds_for(self, tickets: np.ndarray) -> np.ndarray:
        return self.seeds_of(self._seed_number(tickets))

    def take_tickets(self, count: int) -> np.ndarray:
        assert self.limit is not None
        again, self._returned = self._returned[:count], self._returned[count:]
        new = np.arange(self._next_ticket, min(self._next_ticket + count - len(again), self.limit))
        self._next_ticket += len(new)
        return np.concatenate([again, new])

    def return_tickets(self, tickets: np.ndarray) -> None:
        self._returned = np.union1d(self._returned, tickets)

    def draw_seeds(self, count: int) -> np.ndarray:
        self.next_number += count
        return self.seeds_of(np.arange(self.next_number - count, self.next_number))

    def add(self, results: tuple[np.ndarray, ...], knows_failure: bool) -> None:
        """Count episodes by return, length and success.

        A plain version 1 client sends False both for a failure and for an env with no such notion.
        """
        self._results.append(results)
        self.finished += len(results[0])
        self._judges |= knows_failure

    def tally(self, clear: bool) -> Tally:
        if self._results:
            returns, lengths, success = map(np.concatenate, zip(*self._results, strict=True))
            known = np.isfinite(returns)
            self._tally.add(Tally.of(returns[known], lengths[known], success[known]))
            self._results.clear()
        tally = Tally(**vars(self._tally))
        self._judges |= tally.successes > 0
        tally.judged *= self._judges
        if clear:
            self._tally = Tally()
        return tally


class OwnSums:
    """Returns and lengths by slot, for a client that may not report them."""

    def __init__(self) -> None:
        self._sums = np.zeros((0, 2))

    def start(self, slots: int, started: np.ndarray, midway: np.ndarray) -> None:
        """After a reconnect, an episode may be joined `midway`, and then has no known sums."""
        self._sums = grown(self._sums, slots)
        if len(started):
            self._sums[started] = np.where(np.isin(started, midway), np.nan, 0)[:, None]

    def add(self, feedback: Feedback, horizon: int) -> None:
        at, steps = feedback.rows.at, feedback.steps
        self._sums[at, 0] += feedback.rewards
        self._sums[at, 1] += (1 if horizon == 1 else np.nan) if steps is None else steps

    def fill_in(self, endings: Endings, slots: np.ndarray) -> None:
        returns, lengths = self._sums[slots].T
        endings.returns = np.where(np.isfinite(endings.returns), endings.returns, returns)
        endings.lengths = np.where(np.isfinite(endings.lengths), endings.lengths, lengths)

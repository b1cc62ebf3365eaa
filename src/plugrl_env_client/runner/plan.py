"""Which episodes a process plays, and with which seeds."""

import numpy as np

from plugrl_protocol.seeds import EpisodeSeeds

_BLOCK = 8192


class Plan:
    """Every `stride`-th id from `first`: `count` of them, or without end, less those `done`."""

    def __init__(
        self, base_seed: int, first: int, stride: int, count: int | None, done: np.ndarray
    ) -> None:
        self._seeds_of = EpisodeSeeds(base_seed)
        self._next, self._stride, self._done = first, stride, done
        self._stop = None if count is None else first + count * stride
        if count is None and len(done):
            # An open plan has no gaps to fill: the episodes in them were cut short by a stop.
            self._next += len(range(first, int(done.max()) + 1, stride)) * stride
        self._ids = self._seeds = np.zeros(0, np.int64)

    def take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The next ids and their seeds, fewer than `count` once the plan runs out."""
        # Hashing a block at a time keeps the cost of a single episode to two slices.
        while len(self._ids) < count and (self._stop is None or self._next < self._stop):
            stop = self._next + max(count, _BLOCK) * self._stride
            block = np.arange(self._next, min(stop, self._stop or stop), self._stride)
            self._next = stop
            if self._stop is not None:
                block = block[~np.isin(block, self._done)]
            self._ids = np.concatenate([self._ids, block])
            self._seeds = self._seeds_of(self._ids)
        ids, self._ids = self._ids[:count], self._ids[count:]
        seeds, self._seeds = self._seeds[:count], self._seeds[count:]
        return ids, seeds

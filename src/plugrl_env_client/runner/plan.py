"""Which episodes a process plays, and with which seeds."""

import collections
from typing import Protocol

import numpy as np

from plugrl_protocol.messages import Course
from plugrl_protocol.seeds import EpisodeSeeds

_BLOCK = 8192
_TURNS = 64
"""Episodes of each task that are reordered at a time. A LIBERO suite has 50."""


class Remaining:
    """A process's ids, every `stride`-th from `first`, less those that are struck off."""

    def __init__(self, first: int, stride: int) -> None:
        self.first = self.next = first
        self.stride = stride
        self.struck = np.zeros(0, np.int64)
        """Only those beyond `next`, so that a long run needs no more memory than a short one."""

    def strike(self, ids: np.ndarray) -> None:
        ids = np.union1d(self.struck, ids[(ids - self.next) % self.stride == 0])
        ids = ids[ids >= self.next]
        unbroken = np.count_nonzero(ids == self.next + self.stride * np.arange(len(ids)))
        self.next, self.struck = self.next + self.stride * int(unbroken), ids[unbroken:]

    def close_gaps(self, up_to: int = 0) -> None:
        """An open plan gives up the episodes that a stop cut short, and so never replays one."""
        self.next = max(self.next, up_to, int(self.struck.max(initial=-self.stride)) + self.stride)
        self.struck = self.struck[:0]


class Plan(Protocol):
    def take(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ids and seeds for the `free` slots, or for the first few once the plan runs out."""
        ...

    @property
    def next_id(self) -> int:
        """Of this process, beyond all that were taken."""
        ...


class InOrder:
    """What remains of a process's first `count` episodes, or of all."""

    def __init__(self, base_seed: int, remaining: Remaining, count: int | None) -> None:
        if count is None:
            remaining.close_gaps()
        self._seeds_of = EpisodeSeeds(base_seed)
        self._next, self._stride, self._done = remaining.next, remaining.stride, remaining.struck
        self._stop = None if count is None else remaining.first + count * remaining.stride
        self._ids = self._seeds = np.zeros(0, np.int64)

    @property
    def next_id(self) -> int:
        return int(self._ids[0]) if len(self._ids) else self._next

    def take(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(free)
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


class TaskPlan:
    """The episodes of `plan`, in an order in which a slot seldom changes task, `id % period`."""

    def __init__(self, plan: Plan, period: int, slots: int) -> None:
        self._plan, self._period = plan, period
        self._waiting: dict[int, collections.deque[tuple[int, int]]] = {}
        self._tasks = [-1] * slots

    @property
    def next_id(self) -> int:
        return self._plan.next_id

    def take(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        taken, waiting, tasks = [], self._waiting, self._tasks
        for slot in free.tolist():
            if not (waiting or self._refill()):
                break
            if tasks[slot] not in waiting:
                tasks[slot] = max(waiting, key=lambda t: len(waiting[t]) / (1 + tasks.count(t)))
            taken.append(waiting[tasks[slot]].popleft())
            if not waiting[tasks[slot]]:
                del waiting[tasks[slot]]
        ids, seeds = np.array(taken, np.int64).reshape(-1, 2).T
        return ids, seeds

    def _refill(self) -> bool:
        ids, seeds = self._plan.take(np.arange(_TURNS * self._period))
        for episode in zip(ids.tolist(), seeds.tolist(), strict=True):
            self._waiting.setdefault(episode[0] % self._period, collections.deque()).append(episode)
        return bool(self._waiting)


class Steered:
    """The episodes of a course that the server has set, which belong to slots."""

    next_id = 0

    def __init__(self, course: Course, slots: int) -> None:
        self._seeds_of, self._stride = EpisodeSeeds(course.seed), course.stride
        self._ids = np.zeros(slots, np.int64)
        self._ids[course.slots] = course.episode_ids

    def take(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = self._ids[free]
        self._ids[free] += self._stride
        return ids, self._seeds_of(ids)

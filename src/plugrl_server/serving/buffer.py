"""Gathers transitions into the batches of updates."""

import numpy as np

from plugrl_protocol.rows import Rows, any_of, grown
from plugrl_protocol.spaces import Announcement
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.generation import JOB, Generation
from plugrl_server.policy.base import STATE

Source = tuple[int, int]
"""A process and one of its groups."""
_ANYONE = (0, 0)
_MOST_LOOSE = 64
"""Messages that are kept before they are joined. Each weighs 2 KB, however few its rows."""


class Buffer:
    """Fills each update first come, first served. What does not fit opens the next one."""

    def __init__(self) -> None:
        self._parts: dict[Source, list[Transitions]] = {_ANYONE: []}
        self._counts: dict[Source, int] = {_ANYONE: 0}
        self._quotas: dict[Source, int] = {}
        self._size = 0
        self.is_full = False

    def admit(self, announcement: Announcement | None) -> None:
        """Take note of a client that joins."""

    def expect(self, size: int) -> None:
        """Set the size of the next update."""
        self._size = size
        self._quotas = self._share()
        self._review()

    def wants(self, source: Source) -> bool:
        """Whether `source` should act under the present weights, or wait for the next."""
        return not self.is_full

    def add(self, source: Source, transitions: Transitions) -> None:
        source = self._account(source)
        self._parts[source].append(transitions)
        self._counts[source] += len(transitions)
        if self._counts[source] >= self._quotas.get(source, 0):
            self._review()

    def settle(self) -> None:
        """Do what `add` has put off until the clients have their answers."""

    def take(self) -> Transitions:
        taken = []
        for source, quota in self._quotas.items():
            parts, surplus = self._parts[source], self._counts[source] - quota
            kept: list[Transitions] = []
            self._parts[source], self._counts[source] = kept, surplus
            while surplus:
                last = parts.pop()
                cut = max(len(last) - surplus, 0)
                kept.insert(0, last[cut:])
                parts += [last[:cut]] if cut else []
                surplus -= len(last) - cut
            taken += parts
        return Transitions.combine(taken)

    def _review(self) -> None:
        quotas = self._quotas
        self.is_full = bool(quotas) and all(self._counts[s] >= quota for s, quota in quotas.items())

    def _share(self) -> dict[Source, int]:
        return {_ANYONE: self._size}

    def _account(self, source: Source) -> Source:
        return _ANYONE


class BlindBuffer(Buffer):
    """For pretended updates, whose clients' observations need not fit together."""

    def add(self, source: Source, transitions: Transitions) -> None:
        transitions.observation = transitions.next_observation = {}
        super().add(source, transitions)


class RosterBuffer(Buffer):
    """Gives each group of a known set of workers a fixed share, so that timing changes nothing."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self._processes = processes
        self._groups: dict[int, tuple[int, ...]] = {}

    def admit(self, announcement: Announcement | None) -> None:
        assert announcement is not None
        self._groups[announcement.process_id] = announcement.group_sizes
        for group in range(len(announcement.group_sizes)):
            self._parts.setdefault((announcement.process_id, group), [])
            self._counts.setdefault((announcement.process_id, group), 0)
        self.expect(self._size)

    def wants(self, source: Source) -> bool:
        return self._counts[source] < self._quotas.get(source, 0)

    def _share(self) -> dict[Source, int]:
        if len(self._groups) < self._processes:
            return {}
        sizes = {(p, g): n for p in sorted(self._groups) for g, n in enumerate(self._groups[p])}
        edges = np.cumsum([0, *sizes.values()]) * self._size // sum(sizes.values())
        return dict(zip(sizes, np.diff(edges).tolist(), strict=True))

    def _account(self, source: Source) -> Source:
        return source


class GenerationBuffer(Buffer):
    """Waits for a whole episode of each job. Sums are kept by job, so timing rounds nothing."""

    def __init__(self, keeps_transitions: bool) -> None:
        super().__init__()
        self._keeps_transitions = keeps_transitions
        self._unsummed: list[Transitions] = []
        self._kept: list[Transitions] = []
        self._loose: list[Transitions] = []

    def expect(self, size: int) -> None:
        """`size` counts jobs, which the notes of the transitions name."""
        self._players, self._unfinished, self.is_full = np.full(size, -1), size, False
        self._sums = np.zeros((0, size))
        """Of rewards, env steps, transitions, states and their squares."""
        self._unsummed, self._kept, self._loose = [], [], []

    def add(self, source: Source, transitions: Transitions) -> None:
        self._unsummed.append(transitions)
        if any_of(ended := transitions.terminated | transitions.truncated):
            self._unfinished -= int(np.count_nonzero(ended))
            self.is_full = not self._unfinished

    def settle(self) -> None:
        for batch in self._unsummed:
            jobs, states = batch.notes[JOB].astype(np.intp), batch.observation[STATE].T
            at, terms = Rows.of(jobs).at, np.ones((3 + 2 * len(states), len(jobs)))
            terms[0], terms[1], terms[3 : 3 + len(states)] = batch.reward, batch.steps, states
            np.square(terms[3 : 3 + len(states)], terms[3 + len(states) :])
            self._sums = grown(self._sums, len(terms))
            if any_of(is_new := self._players[at] != batch.slot):
                # What a lost client played of a job no longer counts.
                self._players[jobs], self._sums[:, jobs[is_new]] = batch.slot, 0
            self._sums[:, at] += terms
        self._loose += self._unsummed * self._keeps_transitions
        if len(self._loose) >= _MOST_LOOSE:
            self._kept.append(Transitions.combine(self._loose))
            self._loose.clear()
        self._unsummed.clear()

    def take(self) -> Generation:  # type: ignore[override]
        self.settle()
        returns, lengths, counts = self._sums[:3]
        mean, square = np.split(self._sums[3:].sum(1) / (count := int(counts.sum())), 2)
        variance, kept = np.maximum(square - mean * mean, 0), None
        if self._keeps_transitions:
            kept, self._kept, self._loose = Transitions.combine(self._kept + self._loose), [], []
            valid = (self._players[jobs := kept.notes[JOB]] == kept.slot).nonzero()[0]
            kept = kept[valid[np.argsort(jobs[valid], kind="stable")]]
        return Generation(returns, lengths, count, mean, variance, kept)

"""Gathers transitions into the batches of updates."""

import numpy as np

from plugrl_protocol.rows import all_of, any_of, grown
from plugrl_protocol.spaces import Announcement
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.generation import JOB, Generation
from plugrl_server.policy.base import STATE

Source = tuple[int, int]
"""A process and one of its groups."""
_ANYONE = (0, 0)
_UNSUMMED_BYTES, _PART_BYTES = 2**16, 2**9
"""Summing many messages at once is quicker. Each weighs a little, however few its states."""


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

    def expect(self, size: int) -> None:
        """`size` counts jobs, which the notes of the transitions name."""
        self._players, self._unfinished, self.is_full = np.full(size, -1), size, False
        self._sums = np.zeros((0, size))
        """Of rewards, env steps, transitions, states and their squares."""
        self._unsummed: list[Transitions] = []
        self._kept: list[Transitions] = []
        self._bytes = 0

    def add(self, source: Source, transitions: Transitions) -> None:
        if self._bytes > _UNSUMMED_BYTES:
            self._sum_up()
        self._unsummed.append(transitions)
        self._bytes += transitions.observation[STATE].nbytes + _PART_BYTES
        if any_of(ended := transitions.terminated | transitions.truncated):
            self._unfinished -= int(np.count_nonzero(ended))
            self.is_full = not self._unfinished

    def take(self) -> Generation:  # type: ignore[override]
        self._sum_up()
        returns, lengths, counts = self._sums[:3]
        mean, square = np.split(self._sums[3:].sum(1) / (count := int(counts.sum())), 2)
        variance, kept = np.maximum(square - mean * mean, 0), None
        if self._keeps_transitions:
            kept, self._kept = self._valid(Transitions.combine(self._kept)), []
            kept = kept[np.argsort(kept.notes[JOB], kind="stable")]
        return Generation(returns, lengths, count, mean, variance, kept)

    def _sum_up(self) -> None:
        batch, self._unsummed, self._bytes = Transitions.combine(self._unsummed), [], 0
        earlier = self._players.copy()
        self._players[batch.notes[JOB]] = batch.slot  # The last to play a job stays.
        batch = self._valid(batch)
        states = batch.observation[STATE].T.astype(float, order="C")
        terms = np.vstack([batch.reward, batch.steps, np.ones(len(batch)), states, states * states])
        self._sums = sums = grown(self._sums, len(terms))
        sums[:, self._players != earlier] = 0
        places = np.arange(0, sums.size, len(earlier))[:, None] + batch.notes[JOB]
        np.add.at(sums.ravel(), places.ravel(), terms.ravel())  # In order, wherever batches end.
        self._kept += [batch] * self._keeps_transitions

    def _valid(self, batch: Transitions) -> Transitions:
        """Without what clients played of their jobs before they were lost."""
        is_valid = self._players.take(batch.notes[JOB]) == batch.slot
        return batch if all_of(is_valid) else batch[is_valid]

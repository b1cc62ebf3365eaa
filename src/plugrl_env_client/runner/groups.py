"""Which of a worker's envs share their messages, so that one group steps while another waits."""

import numpy as np

from plugrl_env_client.runner.driver import Driver
from plugrl_env_client.runner.link import Link
from plugrl_env_client.runner.overlap import Overlap
from plugrl_env_client.runner.reports import Timing
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol.common.console import note
from plugrl_protocol.messages import GROUPS, Fresh, Infer
from plugrl_protocol.rows import Rows

_MOST_GROUPS = 16  # Each costs messages, and more would gain a few percent at best.


class Groups:
    """Without a `count`, they start as one or two, and are halved while a slow link repays it."""

    def __init__(
        self,
        link: Link,
        driver: Driver,
        slots: Slots,
        is_assigned: bool,
        count: int | None,
        timing: Timing,
    ) -> None:
        self._slots, self._is_assigned = slots, is_assigned
        self._least_to_halve = 2 * driver.min_group_size
        may_halve = link.metadata.get("split_groups") is True and not count
        self._overlap = Overlap(timing, link.round_trip) if may_halve else None
        used = np.arange(len(slots.playing)) if is_assigned else slots.playing.nonzero()[0]
        if not (driver.steps_rows and GROUPS in link.features):
            count = 1
        count = count or (2 if len(used) >= self._least_to_halve else 1)
        self.members = np.array_split(used, min(count, len(used)))
        """The slots of each group. At the start, they never depend on timing."""
        self.to_halve: set[int] = set()
        self._told: dict[int, bytes] = {}

    def idle(self, group: int, if_changed: bool = False) -> Rows | None:
        """The group's slots that want the server to assign an episode."""
        if not self._is_assigned:
            return None
        members = self.members[group]
        resting = ~self._slots.playing[members]
        told, self._told[group] = self._told.get(group), resting.tobytes()
        return None if if_changed and told == self._told[group] else Rows.of(members[resting])

    def review(self, asked: dict[int, Rows]) -> None:
        """Mark groups to be halved at their next turn, if the link leaves the envs idle."""
        if self._overlap is None or not 1 < len(self.members) < _MOST_GROUPS:
            return
        sizes = {group: rows.count for group, rows in asked.items() if rows.count}
        large = [group for group, size in sizes.items() if size >= self._least_to_halve]
        if large and self._overlap.wants_more(len(sizes)):
            self.to_halve = set(large[: _MOST_GROUPS - len(self.members)])

    def halve(self, infer: Infer) -> list[Infer]:
        """The requests to send in its place. The upper half of its rows becomes a new group."""
        self.to_halve.remove(group := infer.group)
        ids, members = infer.rows.ids, self.members[group]
        if len(ids) < 2:
            return [infer]
        self.members[group], upper = np.split(members, [members.searchsorted(np.median(ids))])
        self.members.append(upper)
        if not self.to_halve:
            note(f"The link leaves envs idle, so they now play in {len(self.members)} groups")
        return [self._part_of(infer, group), self._part_of(infer, len(self.members) - 1)]

    def _part_of(self, infer: Infer, group: int) -> Infer:
        """What `infer` asks for the members of `group`."""
        assert infer.step_ids is not None
        kept, fresh = np.isin(infer.rows.ids, self.members[group]), infer.fresh
        rows = Rows.of(infer.rows.ids[kept])
        part = Infer(rows, None, infer.step_ids[kept], group, self.idle(group))
        if fresh and len(sent := kept[fresh.positions].nonzero()[0]):
            positions = (kept.cumsum() - 1)[fresh.positions[sent]]
            seeds = self._slots.seeds[rows.ids[positions]]
            part.fresh = Fresh(positions, fresh.observation.take(sent), fresh.step_ids[sent], seeds)
        return part

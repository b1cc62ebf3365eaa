"""What the parts of `matrix.py` share: taking turns, and a row of its table."""

import statistics
import sys
from dataclasses import dataclass

from plugrl_protocol.common.processes import usable_cores

CORES = usable_cores()
HEADER = "| Work | PlugRL | Peer | The peer's | Ratio | Aim |\n|---|---|---|---|---|---|"


@dataclass
class Row:
    work: str
    ours: list
    peer: str
    theirs: list
    aim: float | None
    in_seconds: bool = False
    """Otherwise the figures are env steps a second."""
    is_cut_off: bool = False
    """The peer was stopped before it had finished."""

    @property
    def ratio(self):
        """Above 1 where PlugRL is faster."""
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return 1 / ratio if self.in_seconds else ratio

    @property
    def is_missed(self):
        return self.aim is not None and self.ratio < self.aim

    def __str__(self):
        shown = "{:.2f} s" if self.in_seconds else "{:,.0f}"
        ours, theirs = (shown.format(statistics.median(x)) for x in (self.ours, self.theirs))
        over = "over " * self.is_cut_off
        aim = f"{self.aim:g}x{', **missed**' * self.is_missed}" if self.aim else ""
        cells = self.work, ours, self.peer, over + theirs, f"{over}{self.ratio:.2f}x", aim
        return f"| {' | '.join(cells)} |"


def in_turns(repeats, *sides):
    """Each side's measurements. They alternate, because a machine's speed drifts."""
    return list(map(list, zip(*([side() for side in sides] for _ in range(repeats)), strict=True)))


def fastest(speed, *axes):
    """The best setting, found one axis at a time from the first choice on each."""
    speeds, best = {}, tuple(axis[0] for axis in axes)
    for index, axis in enumerate(axes):
        settings = [(*best[:index], choice, *best[index + 1 :]) for choice in dict.fromkeys(axis)]
        for setting in settings if len(settings) > 1 else ():
            if setting not in speeds:
                speeds[setting] = speed(*setting)
                print(f"  {setting}: {speeds[setting]:,.0f}", file=sys.stderr)
        best = max(settings, key=lambda setting: speeds.get(setting, 0))
    return best

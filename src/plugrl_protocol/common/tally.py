"""Running statistics over finished episodes, in constant memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
Interval = tuple[float, float]


@dataclass
class Tally:
    episodes: int = 0
    total_return: float = 0.0
    squared_deviation: float = 0.0
    total_length: float = 0.0
    """NaN once an episode's length is unknown."""
    judged: int = 0
    """Episodes whose success is known."""
    successes: int = 0

    @staticmethod
    def of(returns: np.ndarray, lengths: np.ndarray, success: np.ndarray) -> "Tally":
        if not len(returns):
            return Tally()
        deviation = float(np.square(returns - returns.mean()).sum())
        judged, successes = int(np.isfinite(success).sum()), int((success == 1).sum())
        totals = float(returns.sum()), deviation, float(lengths.sum())
        return Tally(len(returns), *totals, judged, successes)

    def add(self, other: "Tally") -> None:
        if self.episodes and other.episodes:
            gap = other.total_return / other.episodes - self.total_return / self.episodes
            weight = self.episodes * other.episodes / (self.episodes + other.episodes)
            self.squared_deviation += gap * gap * weight
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def mean_return(self) -> float | None:
        return self.total_return / self.episodes if self.episodes else None

    @property
    def mean_length(self) -> float | None:
        known = self.episodes and math.isfinite(self.total_length)
        return self.total_length / self.episodes if known else None

    @property
    def success_rate(self) -> float | None:
        """Over all episodes once any is judged, since an env may speak up only on a success."""
        return self.successes / self.episodes if self.judged else None

    def return_interval(self) -> Interval | None:
        """Student's 95% interval of the mean return."""
        if (n := self.episodes) < 2:
            return None
        reach = _student_quantile(n - 1) * math.sqrt(self.squared_deviation / (n - 1) / n)
        return self.total_return / n - reach, self.total_return / n + reach

    def success_interval(self) -> Interval | None:
        """Wilson's 95% interval of the success rate."""
        if not self.judged:
            return None
        n = self.episodes
        centre = (self.successes + _Z**2 / 2) / (n + _Z**2)
        reach = _Z * math.sqrt(self.successes * (n - self.successes) / n + _Z**2 / 4) / (n + _Z**2)
        return max(centre - reach, 0.0), min(centre + reach, 1.0)

    def __str__(self) -> str:
        returns = estimate(self.mean_return, self.return_interval(), ".2f")
        success = estimate(self.success_rate, self.success_interval(), ".1%")
        return f"{self.episodes:,} episodes, mean return {returns}, success {success}"


def estimate(value: float | None, interval: Sequence[float] | None, style: str) -> str:
    span = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return "-" if value is None else f"{value:{style}}{span}"


def _student_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t, which saves the base install from SciPy.

    With t = sqrt(freedom) tan(angle), the density is proportional to cos(angle)^(freedom - 1).
    """
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))

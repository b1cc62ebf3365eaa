"""A custom env over a price series: each day, hold one stake short, flat or long.

    plugrl train examples/trading_env.py

The default prices are SYNTHETIC, with trends put in for a policy to find: a profit on them says
nothing about a real market. `--env.prices FILE.csv` trades on your own. Score such a run on later
prices than it was trained on, since a policy can learn a file by heart.
"""

import csv
import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_env_client.cli import main
from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least
from plugrl_protocol.errors import PlugRLError


@register_env_config("trading-v1")
@dataclass
class TradingConfig(BaseEnvConfig):
    prices: str | None = None
    """A CSV file with the columns Date and Close. Without one, the prices are synthetic."""
    days: int = 250
    """Trading days in an episode."""
    window: int = 10
    """Past days that the policy sees."""
    cost: float = 0.1
    """The cost of buying or selling one stake, in percent of it."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "days", "window", prefix="env.")
        require_at_least(0, self, "cost", prefix="env.")


@register_env("trading-v1")
class TradingEnv(BaseEnv):
    """Trade on synthetic prices, or on a file's. Rewards are in percent of a fixed stake."""

    def __init__(self, config: TradingConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.single_action_space = Discrete(3)  # Short, flat, long.
        self.length = config.window + config.days
        self.history = read_changes(config.prices, self.length) if config.prices else None
        self.changes = np.zeros((self.num_envs, self.length))  # From close to close, in percent.
        self.day = np.zeros(self.num_envs, int)
        self.position, self.held = np.zeros((2, self.num_envs))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        for row, episode_seed in zip(*self.starting_rows(seed, options), strict=True):
            rng = np.random.default_rng(episode_seed)
            if self.history is None:
                self.changes[row] = synthetic_changes(rng, self.length)
            else:
                first = rng.integers(len(self.history) - self.length + 1)
                self.changes[row] = self.history[first : first + self.length]
            self.day[row], self.position[row], self.held[row] = 0, 0, 1
        return self.observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        # No look-ahead: the position meets the first change that the policy has not seen.
        change = self.changes[rows, self.day[rows] + self.config.window]
        position = actions - 1
        rewards = position * change - self.config.cost * abs(position - self.position[rows])
        self.position[rows] = position
        self.held[rows] *= 1 + change / 100
        self.day[rows] += 1
        # The market goes on after the last day, so the episode is truncated and not terminated.
        truncated = self.day[rows] >= self.config.days
        info = {"buy_and_hold": 100 * (self.held[rows] - 1) - self.config.cost}
        return self.observe(rows), rewards, np.zeros_like(truncated), truncated, info

    def observe(self, rows: IndexArray) -> Observation:
        past = self.changes[rows[:, None], self.day[rows, None] + np.arange(self.config.window)]
        return Observation({}, {"changes": past, "position": self.position[rows, None]})


def synthetic_changes(rng: np.random.Generator, days: int) -> np.ndarray:
    """Noise of 1% a day, over a hidden trend of 0.5% a day that turns about every 25 days."""
    turns = rng.integers(2) + np.cumsum(rng.random(days) < 1 / 25)
    return 0.03 + 0.5 * (-1) ** turns + rng.normal(size=days)


def read_changes(file: str, at_least: int) -> np.ndarray:
    """The changes between a file's closing prices, in percent and in order of date."""
    lines = Path(file).read_text("utf-8-sig", errors="replace").splitlines()
    rows = csv.reader(lines, skipinitialspace=True)
    header = [name.strip().lower() for name in next(rows, [])]
    if not {"date", "close"} <= set(header):
        raise PlugRLError(f"{file}, line 1: expected Date and Close, split by commas, in UTF-8")
    closes: dict[datetime, float] = {}
    for row in filter(any, rows):
        try:
            cells = dict(zip(header, map(str.strip, row), strict=True))
            date, close = datetime.fromisoformat(cells["date"]), float(cells["close"])
            if date in closes or not 0 < close < math.inf:
                raise ValueError
        except ValueError:
            raise PlugRLError(
                f"{file}, line {rows.line_num}: expected {len(header)} cells, with a new date "
                f"like 2024-01-31 and a price above 0 like 1234.5, not {','.join(row)!r}"
            ) from None
        closes[date] = close
    if len(closes) <= at_least:
        raise PlugRLError(
            f"{file} has {len(closes)} prices, and an episode needs {at_least + 1}; "
            "lower --env.days"
        )
    prices = np.array([closes[date] for date in sorted(closes)])
    return 100 * (prices[1:] / prices[:-1] - 1)


if __name__ == "__main__":
    main()

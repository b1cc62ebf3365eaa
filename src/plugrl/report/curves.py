"""Learning curves from `metrics.jsonl`, and the band of several."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plugrl_protocol.common.json_files import read_blocks

MOST_POINTS = 500
_SCORES = ("rollout/reward", "rollout/success")
Row = dict[str, float | None]


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Band(NamedTuple):
    mean: Curve
    steps: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_curves(path: Path) -> dict[str, Curve]:
    """The scores and then the losses against env steps, by their keys."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    for rows in read_blocks(path, Row):
        steps, episodes = _column(rows, "env_steps"), _column(rows, "rollout/episodes")
        for key in filter(_is_drawn, set().union(*rows)):
            weights = episodes if key in _SCORES else np.ones(len(rows))
            points = np.stack([steps, _column(rows, key), weights])
            parts[key].append(points[:, np.isfinite(points).all(axis=0) & (weights > 0)])
    keys = sorted(parts, key=lambda key: (key not in _SCORES, key))
    joined = ((key, np.concatenate(parts.pop(key), axis=1)) for key in keys)
    return {key: _thinned(*points) for key, points in joined if points.size}


def _is_drawn(key: str) -> bool:
    return key in _SCORES or (key.startswith("losses/") and key != "losses/epochs")


def _column(rows: list[Row], key: str) -> np.ndarray:
    return np.array([row.get(key) for row in rows], float)


def _thinned(steps: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Curve:
    """Weighted means of neighbours, so that a score stays a mean over episodes."""
    starts = np.linspace(0, len(steps), min(len(steps), MOST_POINTS), endpoint=False).astype(int)
    totals = np.add.reduceat(weights, starts)
    return Curve(*(np.add.reduceat(x * weights, starts) / totals for x in (steps, values)))


def band_of(curves: list[Curve]) -> Band:
    """The mean and the extremes over the steps that all the curves cover, which may be none."""
    first, last = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    mean = np.mean([np.interp(steps, *curve) for curve in curves], axis=0)
    # The extremes also bend between points, where two curves cross.
    fine = np.union1d(steps, np.linspace(first, last, MOST_POINTS if steps.size else 0))
    values = np.array([np.interp(fine, *curve) for curve in curves])
    return Band(Curve(steps, mean), fine, values.min(axis=0), values.max(axis=0))

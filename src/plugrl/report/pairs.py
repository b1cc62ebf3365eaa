"""Differences between evaluations on the same episodes."""

from dataclasses import dataclass

import numpy as np

from plugrl.report.runs import Run
from plugrl.report.settings import episodes_of, grouped
from plugrl_protocol.common.tally import Tally


@dataclass
class Pair:
    """`run` minus `baseline`. Each tally's "return" is an episode's difference."""

    run: Run
    baseline: Run
    returns: Tally
    success: Tally


def pairs_of(runs: list[Run]) -> list[Pair]:
    """Each evaluation against the first before it with which it shares episodes."""
    pairs = []
    for key, alike in grouped(runs, episodes_of).items():
        for index, run in enumerate(alike if key else ()):
            candidates = (_pair(run, baseline) for baseline in alike[:index])
            if pair := next((x for x in candidates if x.returns.episodes), None):
                pairs.append(pair)
    return pairs


def _pair(run: Run, baseline: Run) -> Pair:
    new, old = run.episodes, baseline.episodes
    _, here, there = np.intersect1d(new.ids, old.ids, return_indices=True)
    returns = _tally(new.returns[here] - old.returns[there])
    return Pair(run, baseline, returns, _tally(_won(new.success)[here] - _won(old.success)[there]))


def _won(success: np.ndarray) -> np.ndarray:
    """As in a success rate: once any episode is judged, the others were no success."""
    return np.nan_to_num(success) if np.isfinite(success).any() else success


def _tally(differences: np.ndarray) -> Tally:
    return Tally.of(differences[np.isfinite(differences)], np.zeros(0), np.zeros(0))

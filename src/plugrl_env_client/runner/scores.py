"""Statistics over all of a run's episodes, and by task."""

from typing import Any

import numpy as np

from plugrl_env_client.runner.rows import NORMALIZED, Outcomes, normalized
from plugrl_protocol.common.tally import Tally

_MOST_TASKS = 500
"""With more, the text differs from episode to episode and names no task."""


class Scores:
    """Where `rows_interact`, episodes are not independent, so intervals would be too narrow."""

    def __init__(self, rows_interact: bool) -> None:
        self.total, self._rows_interact = Tally(), rows_interact
        self._tasks: dict[str, Tally] | None = {}

    def add(self, outcomes: Outcomes) -> None:
        self.total.add(tally := _tally(outcomes))
        if self._tasks is None:
            return
        if outcomes.tasks is None:
            self._tasks.setdefault("", Tally()).add(tally)
            return
        names = np.array(["" if task is None else str(task) for task in outcomes.tasks], object)
        if len(self._tasks.keys() | (present := set(names))) > _MOST_TASKS:
            self._tasks = None
            return
        for name in present:
            self._tasks.setdefault(name, Tally()).add(_tally(outcomes.take(names == name)))

    def summary(self, references: tuple[float, float] | None = None) -> dict[str, Any]:
        """With `references`, it has the normalised score too."""
        tasks = sorted(self._tasks.items()) if self._tasks and len(self._tasks) > 1 else []
        score = self._score(self.total)
        for end in "", "_ci95":
            if references and (returns := score[f"mean_return{end}"]) is not None:
                score[NORMALIZED + end] = normalized(returns, references).tolist()
        return score | {"tasks": {name: self._score(tally) for name, tally in tasks}}

    def _score(self, tally: Tally) -> dict[str, Any]:
        return {
            "episodes": tally.episodes,
            "mean_return": tally.mean_return,
            "mean_return_ci95": None if self._rows_interact else tally.return_interval(),
            "mean_length": tally.mean_length,
            "judged_episodes": tally.judged,
            "success_rate": tally.success_rate,
            "success_rate_ci95": None if self._rows_interact else tally.success_interval(),
        }


def _tally(outcomes: Outcomes) -> Tally:
    return Tally.of(outcomes.returns, outcomes.lengths, outcomes.success)

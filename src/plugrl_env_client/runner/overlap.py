"""Notices when a slow link leaves the envs idle, so that more groups would pay."""

from collections.abc import Callable

from plugrl_env_client.runner.reports import Timing

_ROUNDS = 4
"""Turns of each group that one judgement rests on."""
_LEAST_GAIN = 0.05
_LEAST_ROUND_TRIP_S = 0.003
"""A loaded machine takes nearly this long to wake a process, with no link at all."""


class Overlap:
    """`round_trip` measures the link. It is called at most once, and only if the envs wait."""

    def __init__(self, timing: Timing, round_trip: Callable[[], float]) -> None:
        self._timing, self._measure = timing, round_trip
        self._round_trip: float | None = None
        self._judged = self._totals()

    def _totals(self) -> tuple[float, float, float]:
        timing = self._timing
        busy = timing.env_step_s + timing.render_s + timing.record_s + timing.feedback_s
        return timing.feedback_calls, busy, timing.infer_wait_s

    def wants_more(self, groups: int) -> bool:
        """Whether twice as many `groups` would pay, by the time spent since the last judgement."""
        totals = self._totals()
        turns, busy, waited = (now - then for now, then in zip(totals, self._judged, strict=True))
        if turns < _ROUNDS * groups:
            return False
        self._judged = totals
        # In a round, a group steps once and then waits for its answer.
        step, idle = busy / turns, waited * groups / turns
        answer = step * (groups - 1) + idle
        if min(idle, step / 2) < _LEAST_GAIN * (step + answer) or answer < _LEAST_ROUND_TRIP_S:
            return False
        if self._round_trip is None:
            self._round_trip = self._measure()
        # A policy that is slower than the link, or than a group's step, needs its large batches.
        serving = answer - self._round_trip
        return self._round_trip >= _LEAST_ROUND_TRIP_S and serving <= min(self._round_trip, step)

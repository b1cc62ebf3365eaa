"""A run's rows of metrics: when they are due, and what they say."""

import contextlib
import time

from plugrl_protocol.common.tally import Tally
from plugrl_server.metrics import Metrics, Row
from plugrl_server.serving.episodes import Episodes
from plugrl_server.training import Training

_ROW_EVERY_S = 1.0


class Progress:
    def __init__(
        self, metrics: Metrics, training: Training, episodes: Episodes, trains: bool
    ) -> None:
        self._metrics, self._training, self._episodes = metrics, training, episodes
        self._trains = trains
        self._step, self._env_steps, self._at = training.step, training.env_steps, time.monotonic()
        """Of the latest row."""

    def restart_clock(self) -> None:
        self._at = time.monotonic()

    def write(self, more: dict[str, float]) -> Tally:
        """Returns the episodes that the row describes."""
        step, env_steps = self._training.step, self._training.env_steps
        # While the policy stays the same, all of its episodes estimate the same thing.
        tally, now = self._episodes.tally(clear=self._trains), time.monotonic()
        row: Row = {
            "step": step,
            "env_steps": env_steps,
            "rollout/episodes": tally.episodes,
            "rollout/reward": tally.mean_return,
            "rollout/length": tally.mean_length,
            "rollout/success": tally.success_rate,
            "time/env_steps_per_second": (env_steps - self._env_steps) / (now - self._at),
        }
        self._metrics.write(row | more)
        self._step, self._env_steps, self._at = step, env_steps, now
        return tally

    def tick(self) -> None:
        """Without updates, the rows go by the clock."""
        if self._training.step > self._step and time.monotonic() - self._at >= _ROW_EVERY_S:
            self.write({})

    def close(self) -> None:
        is_over = self._episodes.finished == self._episodes.limit
        with contextlib.closing(self._metrics):
            if not self._trains and (self._training.step > self._step or is_over):
                self.write({})

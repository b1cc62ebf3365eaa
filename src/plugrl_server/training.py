"""A run's learning: its learner, the batches that it gets, and the checkpoints that it leaves."""

import logging
import time

from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.base import Learner
from plugrl_server.algorithm.configs import AlgorithmConfig, DummyConfig, TrainingConfig
from plugrl_server.algorithm.sac_algorithm import OffPolicyConfig
from plugrl_server.archive import Archive
from plugrl_server.policy.base import Policy
from plugrl_server.serving.buffer import BlindBuffer, Buffer, GenerationBuffer, RosterBuffer
from plugrl_server.serving.episodes import Episodes

_log = logging.getLogger(__name__)


def _buffer_for(algo: AlgorithmConfig, roster: int | None) -> Buffer:
    if algo.assigns:
        return GenerationBuffer(keeps_transitions=isinstance(algo, OffPolicyConfig))
    if isinstance(algo, DummyConfig):
        return BlindBuffer()
    return RosterBuffer(roster) if roster and algo.trains else Buffer()


class Training:
    """For an algorithm that learns nothing, it only holds the counters."""

    def __init__(
        self,
        algo: AlgorithmConfig,
        seed: int,
        policy: Policy,
        archive: Archive,
        episodes: Episodes,
        roster: int | None,
    ) -> None:
        self._algo, self._seed, self._policy = algo, seed, policy
        self._archive, self._episodes = archive, episodes
        self.collects = algo.assigns or algo.steps_per_update is not None
        self.buffer = _buffer_for(algo, roster)
        self.learner: Learner | None = None
        self.step = self.updates = self.env_steps = self._tried = 0
        if saved := archive.resumed:
            self.step, self.updates, self.env_steps = saved.step, saved.updates, saved.env_steps
            self.start()

    @property
    def is_finished(self) -> bool:
        total = self._algo.total_steps
        return total is not None and self.step >= total

    def start(self) -> None:
        """Once the policy has its shape."""
        if self.collects and self.learner is None:
            self.learner = self._algo.learner(self._policy.model, self._seed)
            self._archive.restore(self.learner)
            self._plan()

    def update(self) -> dict[str, float]:
        assert self.learner is not None
        batch, began = self.buffer.take(), time.monotonic()
        metrics = self.learner.update(batch, self.step)
        self.step, self.updates = self.step + len(batch), self.updates + 1
        if not self.is_finished:
            self._plan()
        return {"update": self.updates, "time/update_s": time.monotonic() - began, **metrics}

    def _plan(self) -> None:
        assert self.learner is not None
        size, total = self._algo.steps_per_update, self._algo.total_steps
        if jobs := self.learner.plan(self.updates):
            self._episodes.offer(*jobs)
            size = len(jobs.tickets)
        elif size and total is not None and total - self.step < 2 * size:
            size = total - self.step  # The remainder alone could be too few rows to trust.
        assert size is not None
        self.buffer.expect(size)

    def save_if_due(self) -> None:
        algo = self._algo
        if isinstance(algo, TrainingConfig) and self.step > self._archive.step:
            is_due = self.updates % algo.save_interval == 0 and self.updates != self._tried
            if is_due or self._archive.is_due:
                self._save()

    def close(self) -> None:
        if self._algo.trains:
            self._save()
            if (saved := self._archive.step) < self.step:
                kept = f"the latest is {self._archive.latest}" if saved else "there is none"
                raise PlugRLError(f"No checkpoint could be saved at step {self.step:,}; {kept}")

    def _save(self) -> None:
        self._tried = self.updates
        try:
            if self.learner is not None:
                self._archive.save(self.learner, self.step, self.updates, self.env_steps)
        except OSError as error:  # A disk that is full now may not be later.
            _log.warning("Cannot save a checkpoint at step %d: %s", self.step, error)

"""A run's own checkpoints: where they go, and which one it resumes from."""

import collections
import logging
import time
from pathlib import Path
from typing import Any

import msgspec

from plugrl_protocol.common.tally import Tally
from plugrl_protocol.errors import PlugRLError
from plugrl_server import checkpoints
from plugrl_server.algorithm.base import Learner
from plugrl_server.checkpoints import Checkpoint
from plugrl_server.config import ServerConfig

_log = logging.getLogger(__name__)
_SCORED_EPISODES = 20


class _Recorded(msgspec.Struct):
    algorithm: str
    seed: int
    checkpoints: str
    run_id: str | None = None


def checkpoint_folder(config: ServerConfig[Any, Any]) -> Path:
    """Relative to the run's folder, unless it is elsewhere."""
    if config.checkpoint_base_dir is None:
        return Path(checkpoints.FOLDER)
    return config.checkpoint_base_dir.resolve() / str(config.exp_name)


class Archive:
    """`saved` is the server's config from the run that is being resumed, if any."""

    def __init__(
        self, config: ServerConfig[Any, Any], run: Path, saved: dict[str, Any] | None
    ) -> None:
        self._config, self._run = config, run
        self.location = checkpoint_folder(config)
        self.run_id: str | None = None
        """That of the run whose checkpoint is `resumed`."""
        self.resumed = None if saved is None else self._resume(saved)
        self.step = self.resumed.step if self.resumed else 0
        """Of the latest checkpoint."""
        self._saved_at = time.monotonic()
        self._recent: collections.deque[Tally] = collections.deque()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.save_every_seconds

    def note_returns(self, tally: Tally) -> None:
        """Keep enough of the latest episodes to score a checkpoint by."""
        recent = self._recent
        if tally.episodes:
            recent.append(tally)
            while sum(x.episodes for x in recent) - recent[0].episodes >= _SCORED_EPISODES:
                recent.popleft()

    @property
    def latest(self) -> Path:
        return self._run / self.location / str(self.step)

    def _resume(self, recorded: dict[str, Any]) -> Checkpoint | None:
        config, algo = self._config, self._config.algo
        try:
            saved = msgspec.convert(recorded, _Recorded)
        except msgspec.ValidationError as error:
            raise PlugRLError(f"{self._run / checkpoints.CONFIG} is damaged: {error}") from error
        if not algo.trains or saved.algorithm != algo.name:
            raise PlugRLError(
                f"Cannot resume {self._run}, a run of {saved.algorithm}, with {algo.name}: "
                "only training can be resumed, and with the same algorithm"
            )
        if config.seed not in (None, saved.seed):
            raise PlugRLError(f"Cannot resume: --seed was {saved.seed} and is now {config.seed}")
        if config.checkpoint_base_dir and self.location != Path(saved.checkpoints):
            raise PlugRLError(
                f"Cannot resume: the checkpoints are in {self._run / saved.checkpoints}"
            )
        config.seed, self.location = saved.seed, Path(saved.checkpoints)
        found = checkpoints.latest(self._run / self.location)
        if found is None:
            _log.warning("%s has no checkpoint yet, so it starts over", self._run)
        elif found.step >= algo.total_steps:
            flag = "train-itrs" if getattr(algo, "train_itrs", None) else "global-steps"
            raise PlugRLError(
                f"{self._run} has finished its {found.step:,} steps; raise --algo.{flag} to go on"
            )
        else:
            self.run_id = saved.run_id
        return found

    def restore(self, learner: Learner) -> None:
        if self.resumed is not None:
            from plugrl_server import trees

            learner.state = trees.load(self.resumed, checkpoints.LEARNER, like=learner.state)
            if learner.replay is not None:
                learner.replay.extend(trees.read(self.resumed, checkpoints.REPLAY)["rows"])

    def save(self, learner: Learner, step: int, updates: int, env_steps: int) -> None:
        from plugrl_server import trees

        model = learner.model
        folder, keep = self._run / self.location, self._config.keep_checkpoints
        if step > self.step:
            self._saved_at = time.monotonic()
            about = Checkpoint(self._config.algo.name, model.policy.spec, step, updates, env_steps)
            # Just after a resume, one lucky episode must not displace the best checkpoint.
            fewest = _SCORED_EPISODES if self.resumed else 1
            if (episodes := sum(tally.episodes for tally in self._recent)) >= fewest:
                about.mean_return = sum(tally.total_return for tally in self._recent) / episodes
            about.is_prunable, about.is_greedy = keep > 0, self._config.algo.is_greedy
            arrays = {checkpoints.MODEL: model.weights, checkpoints.LEARNER: learner.state}
            if learner.replay is not None:
                arrays[checkpoints.REPLAY] = {"rows": learner.replay.rows()}
            if not (folder / str(step) / checkpoints.ABOUT).exists():  # As a signal can leave it.
                about.save(folder, {name: trees.to_bytes(x) for name, x in arrays.items()})
            self.step = step
            checkpoints.prune(folder, keep, self._run / checkpoints.BEST)

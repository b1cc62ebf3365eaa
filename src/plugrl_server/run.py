"""One run of a policy and an algorithm: its counters, updates, metrics and checkpoints."""

import hashlib
import importlib.metadata
import logging
import secrets
import time
from typing import TYPE_CHECKING, Any

from plugrl_protocol import messages
from plugrl_protocol.common.console import say
from plugrl_protocol.common.run_folder import RunFolder
from plugrl_protocol.errors import PlugRLError, ProtocolError, printable
from plugrl_protocol.messages import Infer
from plugrl_server import checkpoints
from plugrl_server.algorithm.base import Learner, Transitions
from plugrl_server.algorithm.configs import DummyConfig, EvalConfig
from plugrl_server.archive import Archive
from plugrl_server.config import ServerConfig
from plugrl_server.device import start_jax
from plugrl_server.metrics import Metrics, Row
from plugrl_server.policy.base import EnvDescription, Inputs
from plugrl_server.policy.configs import NetworkConfig
from plugrl_server.policy.dummy import DummyPolicy
from plugrl_server.serving.buffer import Buffer, RosterBuffer, Source
from plugrl_server.serving.episodes import Episodes
from plugrl_server.serving.session import Session

if TYPE_CHECKING:
    from plugrl_server.policy.network_policy import NetworkPolicy

_log = logging.getLogger(__name__)
_VERSION = importlib.metadata.version("plugrl")
_ROW_EVERY_S = 1.0
_FEATURES = (
    messages.REUSE,
    messages.ANNOUNCE,
    messages.EPISODES,
    messages.GROUPS,
    messages.IDENTITY,
    messages.PACKED,
)


class Run:
    """`roster` is the number of workers, when the same command has started them."""

    def __init__(
        self, config: ServerConfig[Any, Any], folder: RunFolder, roster: int | None
    ) -> None:
        self._config, self._algo, self._folder = config, config.algo, folder
        self._sessions, self._has_data = 0, False
        self.is_private = roster is not None
        self.is_repeatable = self.is_private and self._algo.trains
        algo = config.algo
        self.act_delay_s = algo.fake_inference_duration_sec if isinstance(algo, DummyConfig) else 0

        self._archive = Archive(config, folder.path, folder.saved)
        self._seed = config.seed = config.seed or 0
        self._policy = self._start_policy()
        self._id = self._identify()
        self._learner: Learner | None = None
        self._metrics: Metrics | None = None
        self.step, self._updates, self._env_steps = 0, 0, 0
        if resumed := self._archive.resumed:
            self.step, self._updates, self._env_steps = (
                resumed.step,
                resumed.updates,
                resumed.env_steps,
            )
            self._start_learner()
        self._logged_step = self.step
        self._logged_env_steps, self._logged_at = self._env_steps, time.monotonic()

        counting = (algo.num_episodes, algo.assign_episodes) if isinstance(algo, EvalConfig) else ()
        self._episodes = Episodes(self._seed, *counting)
        self._episodes.next_number = self.step
        self._total_steps: int | None = algo.total_steps
        self.buffer = RosterBuffer(roster) if roster and algo.trains else Buffer()
        self._collects = algo.steps_per_update is not None
        self.is_finished = False
        self._plan_update()

    def _start_policy(self) -> "DummyPolicy | NetworkPolicy":
        config, path = self._config.policy, self._algo.policy_checkpoint_path
        if not isinstance(config, NetworkConfig):
            return DummyPolicy(config)
        saved = self._archive.resumed or (path and checkpoints.find(path))
        device = start_jax(config, self.is_repeatable)
        _log.info("The policy runs on %s", device)

        from plugrl_server.policy.network_policy import NetworkPolicy

        return NetworkPolicy(config, self._seed, device, self._algo.trains, saved)

    def _identify(self) -> str:
        """What tells a client that reconnects whether it has met these weights before."""
        if self._algo.trains:
            saved = self._folder.saved
            return saved["run_id"] if saved and self._archive.resumed else secrets.token_hex(8)
        # Under another seed, the same assigned ids would be other episodes.
        episodes = str(self._seed) if getattr(self._algo, "assign_episodes", False) else ""
        return hashlib.sha256(self._policy.fingerprint() + episodes.encode()).hexdigest()[:16]

    def _start_learner(self) -> None:
        self._learner = self._algo.learner(self._policy.model, self._seed)
        self._archive.restore(self._learner)

    def record(self, env: str | None = None) -> None:
        """Write the config, and with the first of them start on the run's folder."""
        self._folder.record(
            env=env,
            policy=self._policy.metadata()["policy"],
            algorithm=self._algo.name,
            seed=self._seed,
            run_id=self._id,
            checkpoints=self._archive.location,
        )

    def metadata(self) -> dict[str, Any]:
        metadata = {
            "protocol_version": messages.PROTOCOL_VERSION,
            "server": "plugrl",
            "server_version": _VERSION,
            "algorithm": self._algo.name,
            **self._policy.metadata(),
            "training": self._algo.trains,
            "run_id": self._id,
            "assignment_seed": self._seed if self._episodes.assigns else None,
            "features": [*_FEATURES, *[messages.ASSIGN] * self._episodes.assigns],
        }
        return {key: value for key, value in metadata.items() if value is not None}

    def admit(self, number: int, infer: Infer) -> Session:
        """Take a new client on, given its first infer, or raise a refusal."""
        announced = infer.announcement
        if infer.fresh is None:
            raise ProtocolError("the first infer has no observation")
        name = printable(announced.env, 200) if announced else "the client's env"
        space = announced.action_space if announced else None
        try:
            actor = self._policy.actor_for(
                EnvDescription(name, Inputs.of(infer.fresh.observation), space)
            )
            most_bytes = self._config.message_bytes
            session = Session(number, infer, actor, self._episodes, self._collects, most_bytes)
            session.infer(infer)  # A misfit must show before files are cleared.
        except Exception:
            self._start_afresh_if_unused()
            raise
        self._sessions += 1
        self.buffer.admit(announced)
        if self._collects and self._learner is None:
            self._start_learner()
        if self._metrics is None or (self._sessions == 1 and not self._has_data):  # After a stray.
            try:
                self.record(announced.env if announced else None)
                self._metrics = self._metrics or Metrics(
                    self._folder.path, self._config, self.step, self._total_steps
                )
            except OSError as error:
                raise PlugRLError(f"Cannot write to {self._folder.path}: {error}") from error
            self._logged_at = time.monotonic()
        envs = f", {sum(announced.group_sizes)} of {name}" if announced else ""
        _log.log(
            logging.DEBUG if self.is_private else logging.INFO, "Client %d joined%s", number, envs
        )
        return session

    def release(self, session: Session) -> None:
        session.close()
        self._sessions -= 1
        self._start_afresh_if_unused()

    def _start_afresh_if_unused(self) -> None:
        """A stray first client must not leave a policy that fits none of the real ones."""
        if not (self._sessions or self._has_data or self._archive.resumed):
            self._policy.forget_shape()
            self._learner = None

    @property
    def lacks_episodes(self) -> bool:
        """Whether the run waits for counted episodes that are all in clients' hands."""
        return self._episodes.are_all_taken

    def collect(
        self, source: Source, count: int, env_steps: int, transitions: Transitions | None
    ) -> None:
        self._env_steps += env_steps
        self._has_data = self._has_data or count > 0
        if transitions is not None:
            self.buffer.add(source, transitions)
        elif not self._collects:
            self.step += count
            total, episodes = self._total_steps, self._episodes
            if episodes.finished == episodes.limit or (total is not None and self.step >= total):
                self.is_finished = True

    def update(self) -> None:
        assert self._learner is not None
        batch, began, learner, model = (
            self.buffer.take(),
            time.monotonic(),
            self._learner,
            self._policy.model,
        )
        before: Any = learner.state, model and model.weights, self.step, self._updates
        try:
            metrics = learner.learn(batch, self.step)
            self.step, self._updates = self.step + len(batch), self._updates + 1
        except BaseException:  # What is saved next must be from between two updates.
            learner.state, weights, self.step, self._updates = before
            if model is not None:
                model.weights = weights
            raise
        self._log_row(
            {"update": self._updates, "time/update_s": time.monotonic() - began, **metrics}
        )
        if self._algo.trains and self._updates % self._algo.save_interval == 0:
            self._try_to_save()
        self._plan_update()

    def _plan_update(self) -> None:
        size, total = self._algo.steps_per_update, self._total_steps
        self.is_finished = total is not None and self.step >= total
        if size is not None and not self.is_finished:
            # A last update takes the remainder too, which alone could be too few rows to trust.
            left = size if total is None or total - self.step >= 2 * size else total - self.step
            self.buffer.expect(left)

    def tick(self) -> None:
        if self._archive.is_due:
            self._try_to_save()
        # Without updates, the metrics go by the clock.
        is_due = time.monotonic() - self._logged_at >= _ROW_EVERY_S
        if is_due and self.step > self._logged_step:
            self._log_row({})

    def _log_row(self, more: dict[str, float]) -> None:
        assert self._metrics is not None
        # While the policy stays the same, all of its episodes estimate the same thing.
        tally, now = self._episodes.tally(clear=self._algo.trains), time.monotonic()
        self._archive.note_returns(tally)
        speed = (self._env_steps - self._logged_env_steps) / (now - self._logged_at)
        row: Row = {
            "step": self.step,
            "env_steps": self._env_steps,
            "rollout/episodes": tally.episodes,
            "rollout/reward": tally.mean_return,
            "rollout/length": tally.mean_length,
            "rollout/success": tally.success_rate,
            "time/env_steps_per_second": speed,
        }
        self._metrics.write(row | more)
        self._logged_step, self._logged_env_steps, self._logged_at = self.step, self._env_steps, now

    def _try_to_save(self) -> None:
        try:
            self._save()
        except OSError as error:  # A disk that is full now may not be later.
            _log.warning("Cannot save a checkpoint at step %d: %s", self.step, error)

    def _save(self) -> None:
        if self._algo.trains and self._learner is not None:
            counters = self.step, self._updates, self._env_steps
            self._archive.save(self._policy.model, self._learner, *counters)

    def close(self) -> None:
        """Save and report what there is, however the run ended."""
        self._try_to_save()
        if self._metrics is not None:
            is_over = self._episodes.finished == self._episodes.limit
            if not self._algo.trains and (self.step > self._logged_step or is_over):
                self._log_row({})
            self._metrics.close()
        if self._algo.trains and (saved := self._archive.step) < self.step:
            kept = f"the latest is {self._archive.latest}" if saved else "there is none"
            raise PlugRLError(f"No checkpoint could be saved at step {self.step:,}; {kept}")
        if self._algo.trains and self.step:
            say(f"Trained for {self.step:,} steps; saved {self._archive.latest}")
        elif self._metrics is not None and not self.is_private:
            say(f"Served {self._episodes.tally(clear=False)}")

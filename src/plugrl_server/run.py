"""One run of a policy and an algorithm: who may join it, and when it is over."""

import contextlib
import hashlib
import importlib.metadata
import logging
import secrets
from typing import Any

import numpy as np

from plugrl_protocol import messages
from plugrl_protocol.common.console import say
from plugrl_protocol.common.run_folder import RunFolder
from plugrl_protocol.errors import PlugRLError, ProtocolError, printable
from plugrl_protocol.messages import Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server import checkpoints
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.configs import DummyConfig, EvalConfig
from plugrl_server.archive import Archive
from plugrl_server.config import ServerConfig
from plugrl_server.metrics import Metrics
from plugrl_server.policy.base import Actor, EnvDescription, Inputs
from plugrl_server.policy.configs import Occasion
from plugrl_server.progress import Progress
from plugrl_server.serving.buffer import Source
from plugrl_server.serving.episodes import Episodes
from plugrl_server.serving.guest import Guest
from plugrl_server.serving.host import client_log
from plugrl_server.serving.session import Session
from plugrl_server.training import Training

_VERSION = importlib.metadata.version("plugrl")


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

        self._archive = archive = Archive(config, folder.path, folder.saved)
        self._seed = config.seed = config.seed or 0
        path = algo.policy_checkpoint_path
        saved = archive.resumed or (checkpoints.find(path) if path else None)
        self._policy = config.policy.start(Occasion(algo, self._seed, saved, self.is_repeatable))
        self._id, self._unused_policy = self._identify(), self._policy.metadata()
        self._env_actions: dict[str, ActionSpace | None] = {}
        """Those of the latest env, under what it observes."""

        is_eval = isinstance(algo, EvalConfig)
        self.assigns = algo.assign_episodes if is_eval else algo.assigns
        limit = algo.num_episodes if is_eval else 0 if algo.assigns else None
        self._episodes = Episodes(self._seed, limit, self.assigns)
        self._training = Training(algo, self._seed, self._policy, archive, self._episodes, roster)
        self._episodes.next_number = self._training.step
        self._progress: Progress | None = None
        """From the first client on."""
        self.buffer, self.is_finished = self._training.buffer, False

    def _identify(self) -> str:
        """What tells a client that reconnects whether it has met these weights before."""
        if self._algo.trains:
            return self._archive.run_id or secrets.token_hex(8)
        # Under another seed, the same assigned ids would be other episodes.
        episodes = str(self._seed) if getattr(self._algo, "assign_episodes", False) else ""
        return hashlib.sha256(self._policy.fingerprint() + episodes.encode()).hexdigest()[:16]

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
            # The shape that a guest has given it lasts only until an env comes.
            **(self._unused_policy if self._is_unused else self._policy.metadata()),
            "training": self._algo.trains,
            "run_id": self._id,
            # A client splits its groups by the clock, and the weights depend on the groups.
            "split_groups": not self.is_repeatable,
            "assignment_seed": self._seed if self._episodes.assigns else None,
            "features": [
                *messages.USUAL_FEATURES,
                *[messages.ASSIGN, messages.LASTING_IDLE] * self.assigns,
            ],
        }
        return {key: value for key, value in metadata.items() if value is not None}

    def admit(self, number: int, infer: Infer) -> Session:
        """Take a new client on, given its first infer, or raise a refusal."""
        announced = infer.announcement
        if infer.fresh is None:
            raise ProtocolError("the first infer has no observation")
        name = printable(announced.env, 200) if announced else "the client's env"
        space = announced.action_space if announced else None
        training, most_bytes = self._training, self._config.message_bytes
        self._start_afresh_if_unused()
        try:
            actor = self._policy.actor_for(EnvDescription(name, infer.fresh.observation, space))
            training.start()
            actor = training.learner.actor if self._algo.trains and training.learner else actor
            session = Session(number, infer, actor, self._episodes, training.collects, most_bytes)
            session.infer(infer)  # A misfit must show before files are cleared.
        except Exception:
            self._start_afresh_if_unused()
            raise
        self._sessions += 1
        self._env_actions = {str(Inputs.of(infer.fresh.observation)): space}
        self.buffer.admit(announced)
        is_after_stray = self._sessions == 1 and not self._has_data
        if self._progress is None or is_after_stray:
            self._begin(announced.env if announced else None)
        envs = f", {sum(announced.group_sizes)} of {name}" if announced else ""
        level = logging.DEBUG if self.is_private else logging.INFO
        client_log.log(level, "Client %d joined%s", number, envs)
        return session

    def _begin(self, env: str | None) -> None:
        path, training = self._folder.path, self._training
        try:
            self.record(env)
            if self._progress is None:
                total = self._algo.total_steps
                metrics = Metrics(path, self._config, training.step, total, self._id)
                self._progress = Progress(metrics, training, self._episodes, self._algo.trains)
        except OSError as error:
            raise PlugRLError(f"Cannot write to {path}: {error}") from error
        self._progress.restart_clock()

    def admit_guest(self, number: int) -> Guest:
        return Guest(number, self._episodes.seeds_of(np.array([~number])))

    def actor_for_guest(self, observation: Observation) -> Actor:
        """One that observes what the envs do is taken to act as they do, and joins their batch."""
        space = self._env_actions.get(str(Inputs.of(observation)))
        return self._policy.actor_for(EnvDescription("the openpi request", observation, space))

    def release(self, session: Session | Guest) -> None:
        self._sessions -= isinstance(session, Session)
        self._start_afresh_if_unused()
        try:
            session.close()
        except Exception:
            client_log.exception("The policy failed to forget a client")

    @property
    def _is_unused(self) -> bool:
        return not (self._sessions or self._has_data or self._archive.resumed)

    def _start_afresh_if_unused(self) -> None:
        """A stray first client must not leave a policy that fits none of the real ones."""
        if self._is_unused:
            self._policy.forget_shape()
            self._training.learner = None

    @property
    def lacks_episodes(self) -> bool:
        """Whether the run waits for counted episodes that are all in clients' hands."""
        return self._episodes.are_all_taken

    def collect(
        self, source: Source, count: int, env_steps: int, transitions: Transitions | None
    ) -> None:
        training = self._training
        training.env_steps += env_steps
        self._has_data = self._has_data or count > 0
        if transitions is not None:
            self.buffer.add(source, transitions)
        elif not training.collects:
            training.step += count
            episodes = self._episodes
            self.is_finished |= episodes.finished == episodes.limit or training.is_finished

    def update(self) -> None:
        assert self._progress is not None
        self._archive.note_returns(self._progress.write(self._training.update()))
        self._training.save_if_due()
        self.is_finished = self._training.is_finished

    def tick(self) -> None:
        self._training.save_if_due()
        if self._progress is not None:
            self._progress.tick()

    def close(self) -> None:
        """Save and report what there is, however the run ended."""
        with contextlib.closing(self._progress) if self._progress else contextlib.nullcontext():
            self._training.close()
        if self._algo.trains and (step := self._training.step):
            say(f"Trained for {step:,} steps; saved {self._archive.latest}")
        elif self._progress is not None and not self.is_private:
            say(f"Served {self._episodes.tally(clear=False)}")

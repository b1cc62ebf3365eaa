"""One worker: builds its envs, and plays its episodes over as many connections as it takes."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.recorder.recorder import Recorder
from plugrl_env_client.recorder.shelf import STAGING
from plugrl_env_client.runner.driver import Driver
from plugrl_env_client.runner.link import Disconnected, Link
from plugrl_env_client.runner.painter import Painter, draws_on_demand
from plugrl_env_client.runner.plan import Remaining
from plugrl_env_client.runner.reports import Report, Reporter
from plugrl_env_client.runner.rollout import Rollout
from plugrl_env_client.runner.schedule import Schedule
from plugrl_env_client.runner.slots import Slots
from plugrl_env_client.utils.registration import Family
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.console import note, say
from plugrl_protocol.common.run_folder import RUNS
from plugrl_protocol.errors import PlugRLError, ProtocolError

_log = logging.getLogger(__name__)
_MAX_FAILURES = 5
_SOUND_AFTER_S, _SOUND_AFTER_ROUNDS = 30, 16


@dataclass
class Job:
    family: Family
    config: ClientConfig[Any]
    process_id: int
    remaining: Remaining
    server: dict[str, Any] | None = None
    """The `identity` of the server that the run has met so far."""
    quiet: bool = False


def identity(metadata: dict[str, Any]) -> dict[str, Any]:
    return {"run_id": metadata.get("run_id"), "training": metadata.get("training") is True}


def make_env(job: Job, env_config: Any) -> Any:
    config, runner = job.config, job.config.runner
    return gym.make_vec(
        job.family.uid,
        num_envs=config.num_envs,
        vectorization_mode="vector_entry_point",
        config=env_config,
        max_episode_steps=runner.max_episode_steps,
        process_id=job.process_id if runner.pass_proc_id else None,
        total_processes=config.num_procs if runner.pass_proc_id else None,
    )


def run_worker(job: Job, signals: Signals, post: Callable[[Report], None]) -> None:
    config, family, process_id = job.config, job.family, job.process_id
    records = config.recorder.covers(process_id)
    env_config, switch = copy.copy(config.env), family.env_class.render_flag
    is_off = getattr(env_config, switch, None) is False
    for_video_only = (
        records and config.recorder.films and is_off and draws_on_demand(family.env_class)
    )
    if for_video_only:
        setattr(env_config, switch, True)
    with signals.impatient():
        env = make_env(job, env_config)
    with contextlib.closing(env):
        reporter, recorder = Reporter(process_id, post), None
        reporter.progress.reference_returns = env.unwrapped.reference_returns
        slots = Slots(env.num_envs, family.success_threshold, reporter)
        painter = Painter(env.unwrapped, reporter.progress.timing, for_video_only)
        if records and (config.recorder.frequency or config.recorder.films):
            staging = RUNS.resolve() / str(config.exp_name) / STAGING / str(process_id)
            recorder = Recorder(config.recorder, staging, env.num_envs, painter, reporter, signals)
            slots.hold_back = recorder.finished
        driver = Driver(
            env, family.uid, getattr(config.env, "name", None), slots, painter, recorder
        )
        _Worker(job, driver, slots, reporter, recorder, signals).run()


class _Worker:
    def __init__(
        self,
        job: Job,
        driver: Driver,
        slots: Slots,
        reporter: Reporter,
        recorder: Recorder | None,
        signals: Signals,
    ) -> None:
        self._job, self._config, self._process_id = job, job.config, job.process_id
        self._driver, self._slots, self._reporter, self._signals = driver, slots, reporter, signals
        self._progress, self._recorder = reporter.progress, recorder
        self._schedule = Schedule(
            job.config, job.process_id, job.remaining, driver, slots, self._progress, recorder
        )
        self._server, self._expects_new_run = job.server, False

    def run(self) -> None:
        self._report()
        try:
            with self._signals.impatient():
                self._play()
        finally:
            if self._recorder:
                self._report()  # The other rows need not wait for the last recordings.
                self._recorder.close()
            self._report()

    def _play(self) -> None:
        failures, timing = 0, self._progress.timing
        while True:
            episodes, rounds, began = self._slots.finished, timing.infer_calls, time.monotonic()
            try:
                return self._play_one_connection()
            except (Disconnected, ProtocolError) as error:
                self._expects_new_run = isinstance(error, Disconnected) and error.run_finished
                if self._expects_new_run and not self._config.reconnect_on_server_stop:
                    self._progress.is_run_over = True
                    return self._tell(_log.info, "The server finished its run")
                self._progress.is_connected = False
                # Training keeps its steps, where anything else starts the episodes again.
                trained = self._server and self._server["training"] and timing.infer_calls - rounds
                is_sound = self._slots.finished > episodes or (trained or 0) > _SOUND_AFTER_ROUNDS
                failures = (
                    1 if is_sound or time.monotonic() - began > _SOUND_AFTER_S else failures + 1
                )
                self._back_off(error, failures)

    def _back_off(self, error: Exception, failures: int) -> None:
        if failures >= _MAX_FAILURES:
            raise PlugRLError(
                f"Gave up after {failures} connections that finished no episode ({error}); "
                "the server's log has more"
            )
        for _ in range(2**failures):
            time.sleep(0.1)
            self._tick()
        # Said after the pause, in which a signal that was meant for both sides has arrived.
        if self._expects_new_run:
            self._tell(_log.info, "The server finished its run; waiting for another")
        else:
            _log.warning("Lost the server (%s); reconnecting", error)
            self._progress.reconnects += 1

    def _play_one_connection(self) -> None:
        config, driver, slots, schedule = self._config, self._driver, self._slots, self._schedule
        link = Link(config, self._job.family.uid, driver.action_space.shape, self._tick)
        with contextlib.closing(link):
            self._tell(say, f"Server metadata: {link.metadata}")
            self._progress.is_connected = True
            goes_on, self._progress.server = self._recognize(link), link.metadata
            batch = schedule.join(link, goes_on, self._expects_new_run)
            while batch is not None and (schedule.plan is None or slots.playing.any()):
                rollout = Rollout(link, driver, slots, schedule.plan, config, self._reporter)
                course = rollout.play(batch, self._process_id, self._tick)
                batch = None if course is None else schedule.follow(course)

    def _recognize(self, link: Link) -> bool:
        """Refuse to mix two policies' scores. Returns whether training goes on."""
        before, self._server = self._server, identity(link.metadata)
        is_training = before is not None and before["training"] and self._server["training"]
        if before not in (None, self._server) and not self._expects_new_run:
            if not is_training:
                raise PlugRLError(
                    "The server now has another policy than these episodes began with"
                )
            _log.warning("The server now has another run, which starts its learning anew")
        return is_training

    def _tick(self) -> None:
        self._signals.check()
        self._report()

    def _report(self) -> None:
        self._progress.running = int(np.count_nonzero(self._slots.playing))
        self._progress.next_id = plan.next_id if (plan := self._schedule.plan) else 0
        if self._recorder:
            self._recorder.hand_over(wait=self._progress.is_one_off)
        self._reporter.report()

    def _tell(self, log: Callable[[str], None], line: str) -> None:
        """Every worker has the same to say, so only the first is shown."""
        (note if self._process_id or self._job.quiet else log)(line)

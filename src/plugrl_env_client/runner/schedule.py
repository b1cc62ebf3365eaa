"""Settles with each server who chooses the episodes, and starts the first of them."""

from typing import Any

import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_env_client.recorder.recorder import Recorder
from plugrl_env_client.runner.driver import Driver
from plugrl_env_client.runner.link import Link
from plugrl_env_client.runner.plan import InOrder, Plan, Remaining, Steered, TaskPlan
from plugrl_env_client.runner.reports import Progress
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.messages import ASSIGN, STEER, Course
from plugrl_protocol.observation import Observation

_OWN = "own"


class Schedule:
    """Its methods return the envs' present observation, to play from."""

    def __init__(
        self,
        config: ClientConfig[Any],
        process_id: int,
        remaining: Remaining,
        driver: Driver,
        slots: Slots,
        progress: Progress,
        recorder: Recorder | None,
    ) -> None:
        self._config, self._process_id, self._remaining = config, process_id, remaining
        self._driver, self._slots = driver, slots
        self._progress, self._recorder = progress, recorder
        self._count = config.episodes_of(process_id)
        self._choice: str | None = None
        """How episodes were chosen on the last connection: `_OWN`, `ASSIGN` or `STEER`."""
        self.plan: Plan | None = None
        """None while the server assigns the episodes."""

    def join(self, link: Link, training_goes_on: bool, is_new_run: bool) -> Observation | None:
        """Go on as on the last connection, if this server allows it. None: no episode is left."""
        slots, broken = self._slots, self._slots.playing.nonzero()[0]
        is_assigned = self._count is None and ASSIGN in link.features
        choice = STEER if STEER in link.features else ASSIGN if is_assigned else _OWN
        # One that steers must see all the slots, to set their course anew.
        if choice == STEER or choice != self._choice:
            return self._begin(link, choice)
        if training_goes_on and self.plan is not None:
            return self._driver.reset(broken[:0])  # The episodes go on from where they stand.
        if is_new_run and self._count is None:  # With no count of its own, it depends on the run.
            return self._begin(link, choice)
        self._progress.errors += int(np.count_nonzero(slots.lengths[broken]))
        if self.plan is None:
            slots.playing[:] = False  # The server assigns them again.
            return self._driver.reset(broken[:0])
        slots.start(broken, slots.episode_ids[broken], slots.seeds[broken])
        return self._driver.reset(broken)

    def follow(self, course: Course) -> Observation:
        slots = self._slots
        if course.slots.max() >= len(slots.playing):
            raise ProtocolError("the server set a course for a slot that does not exist")
        plan, self._progress.server_seed = Steered(course, len(slots.playing)), course.seed
        self.plan = plan if course.stride else None
        slots.playing[:] = False
        slots.start(course.slots, *plan.take(course.slots))
        return self._driver.reset(course.slots)

    def _begin(self, link: Link, choice: str) -> Observation | None:
        """Make a plan, which can depend on what the server is doing, and start on it."""
        config, runner, count = self._config, self._config.runner, self._count
        slots, progress, is_assigned = self._slots, self._progress, choice == ASSIGN
        if choice == STEER and (count is not None or runner.first_episode):
            raise PlugRLError("The server chooses the episodes; leave out their count and first id")
        if is_assigned and runner.first_episode:
            raise PlugRLError("The server assigns the episodes; leave out --runner.first-episode")
        if self._choice == _OWN and self.plan:
            self._remaining = Remaining(self.plan.next_id, config.num_procs)
        self._choice = choice
        if count is None and link.metadata.get("training") is not True:
            count = config.num_envs
        assert runner.seed is not None
        remaining = (
            Remaining(self._process_id, config.num_procs) if is_assigned else self._remaining
        )
        plan: Plan = InOrder(runner.seed, remaining, count)
        if (period := self._driver.task_period) > 1:
            plan = TaskPlan(plan, period, config.num_envs)
        ids, seeds = plan.take(np.arange(config.num_envs))
        slots.playing[:] = False
        slots.start(started := np.arange(len(ids)), ids, seeds)
        if is_assigned:
            slots.playing[:] = False  # This reset only shows the server what envs observe.
        self.plan, progress.planned = (None, None) if is_assigned else (plan, count)
        progress.is_assigned, progress.action_space = is_assigned, self._driver.action_space
        progress.server_seed = link.metadata.get("assignment_seed") if is_assigned else None
        if self._recorder:
            counting = runner.first_episode, config.num_procs
            self._recorder.counting = counting if choice == _OWN else None
        return self._driver.reset(started) if len(ids) else None

"""A worker's loop: actions come in, envs step, and feedback goes out with the next request."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plugrl_env_client.config import WorkerOptions
from plugrl_env_client.runner.chunks import Staggered, run_together
from plugrl_env_client.runner.driver import Driver
from plugrl_env_client.runner.groups import Groups
from plugrl_env_client.runner.link import Link
from plugrl_env_client.runner.plan import Plan
from plugrl_env_client.runner.reports import Reporter
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.messages import (
    ANNOUNCE,
    LASTING_IDLE,
    REUSE,
    Action,
    Assignment,
    Course,
    Feedback,
    Fresh,
    Infer,
)
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import NO_ROWS, Rows, all_of
from plugrl_protocol.spaces import Announcement

_ONE = np.array(1)  # Quicker to add than a Python int, which shows with few envs.


class Rollout:
    """Plays over one connection. Without a `plan`, the server assigns the episodes."""

    def __init__(
        self,
        link: Link,
        driver: Driver,
        slots: Slots,
        plan: Plan | None,
        options: WorkerOptions,
        reporter: Reporter,
    ) -> None:
        if plan is None and driver.rows_interact and link.metadata.get("training"):
            raise PlugRLError(
                f"The envs of {driver.name} interact, so the server's "
                f"{link.metadata.get('algorithm')} cannot score them apart; start it with ppo"
            )
        self._link, self._driver, self._slots, self._plan = link, driver, slots, plan
        self._options, self._reporter = options, reporter
        self._reuses = options.reuse_feedback_obs and REUSE in link.features
        self._staggered = None if driver.steps_rows else Staggered(driver, slots)
        self._idle_lasts = LASTING_IDLE in link.features
        timing = reporter.progress.timing
        self._groups = Groups(link, driver, slots, plan is None, options.runner.groups, timing)
        self._asked: dict[int, Rows] = {}

    def play(
        self, batch: Observation, process_id: int, on_due: Callable[[], None]
    ) -> Course | None:
        """Play from `batch`, the envs' present observation, to the plan's end or a new course."""
        link, groups, asked, clock = self._link, self._groups, self._asked, time.perf_counter
        reporter, progress = self._reporter, self._reporter.progress
        timing = progress.timing
        # Once the server has heard of an assigned episode's end, it will not assign it again.
        reports_first = progress.is_one_off
        self._open(batch, process_id)
        sent_at = clock()
        while asked:
            if isinstance(action := link.receive(), Course):
                return action
            received_at, aside = clock(), timing.render_s + timing.record_s
            feedback, infer = self._advance(action)
            stepped_at = clock()
            if reports_first and feedback and feedback.endings:
                on_due()
            if groups.to_halve and infer and infer.group in groups.to_halve:
                for half in groups.halve(infer):
                    self._send(feedback, half)
                    feedback = None
            else:
                self._send(feedback, infer)
            # The clock starts with the first action, before which the server may be compiling.
            timing.infer_wait_s += received_at - sent_at if progress.first_action_at else 0
            timing.env_step_s += (
                stepped_at - received_at - (timing.render_s + timing.record_s - aside)
            )
            timing.feedback_s += (sent_at := clock()) - stepped_at
            progress.first_action_at = progress.first_action_at or received_at
            progress.last_step_at = stepped_at
            if sent_at > reporter.due_at:
                on_due()
                groups.review(asked)
                sent_at = clock()
        return None

    def _open(self, batch: Observation, process_id: int) -> None:
        driver, sizes = self._driver, tuple(map(len, self._groups.members))
        for group, members in enumerate(self._groups.members):
            infer = self._request(group, members, batch, reuses=False)
            assert infer is not None
            if group == 0 and ANNOUNCE in self._link.features:
                infer.announcement = Announcement(
                    driver.name, driver.action_space, sizes, process_id
                )
                if infer.fresh is None:  # With no rows, it still shows keys and shapes.
                    first, none = members[:1], NO_ROWS.ids
                    sample = driver.with_images(batch.take(first), first)
                    infer.fresh = Fresh(none, sample.take(none), none, none)
            self._send(None, infer)

    def _send(self, feedback: Feedback | None, infer: Infer | None) -> None:
        self._link.send(feedback, infer)
        self._slots.settle()
        timing = self._reporter.progress.timing
        timing.feedback_calls += feedback is not None
        if infer is not None:
            self._asked[infer.group] = infer.rows
            timing.infer_calls += 1

    def _advance(self, action: Action) -> tuple[Feedback | None, Infer | None]:
        """Run a group's actions. Returns what came of them, and the group's next request."""
        group = action.group
        if (rows := self._asked.pop(group, None)) is None:
            raise ProtocolError(f"the server sent actions that group {group} did not ask for")
        if not rows.count:
            batch = self._restart(NO_ROWS.ids, action.assignment)
            return None, self._request(group, self._groups.members[group], batch, reuses=False)
        feedback = self._run(rows, self._chunk(action, rows))
        infer = self._follow(feedback, group, action.assignment)
        staggered = self._staggered
        while staggered and not (infer and infer.rows.count) and staggered.busy.any():
            # An infer must come between two feedbacks, so this one waits to go with the next.
            infer = self._follow(later := staggered.run(), group, None)
            if infer:  # The server never got the last one, nor what that called idle.
                infer.idle = self._groups.idle(group)
            step_ids = np.concatenate([feedback.step_ids, later.step_ids])
            feedback = replace(Feedback.join([feedback, later]), group=group, step_ids=step_ids)
        return feedback, infer

    def _chunk(self, action: Action, rows: Rows) -> np.ndarray:
        """The actions to run, as a writable array of the env's type."""
        driver, chunk = self._driver, action.chunk
        space = driver.action_space
        if chunk.shape[1:] != (rows.count, *space.shape) or not len(chunk):
            raise PlugRLError(
                f"The policy does not fit {driver.name}, which takes {space}: the server sent "
                f"shape {list(chunk.shape)}, not {['horizon', rows.count, *space.shape]}"
            )
        if action.rows is not None and not np.array_equal(action.rows.ids, rows.ids):
            if not np.array_equal(np.sort(action.rows.ids), rows.ids):
                raise ProtocolError("the server sent actions for other envs than were asked for")
            chunk = chunk[:, np.argsort(action.rows.ids)]
        chunk = chunk[: self._options.runner.replan_steps]
        if chunk.dtype.kind != "f" or chunk.dtype == driver.action_dtype:
            actions = chunk.astype(driver.action_dtype)
        else:
            with np.errstate(all="ignore"):
                actions = chunk.astype(driver.action_dtype)
        if chunk.dtype.kind == "f":
            if not all_of(np.isfinite(actions)):
                raise PlugRLError("The server sent an action that is not finite")
            if space.discrete and (actions != chunk).any():
                raise PlugRLError(f"The server sent fractions, but {driver.name} takes {space}")
        # A server that was told the space keeps to it.
        if space.discrete and ANNOUNCE not in self._link.features:
            low, high = space.bounds()
            if len(outside := chunk[(chunk < low) | (chunk > high)]):
                raise PlugRLError(
                    f"The policy does not fit {driver.name}, which takes {space}: "
                    f"the server sent {outside[0]}"
                )
        return actions

    def _run(self, rows: Rows, chunk: np.ndarray) -> Feedback:
        staggered = self._staggered
        if staggered is None or (len(chunk) == 1 and rows.count == self._driver.num_envs):
            return run_together(self._driver, self._slots, rows, chunk)
        staggered.load(rows, chunk)
        return staggered.run()

    def _follow(
        self, feedback: Feedback, group: int, assignment: Assignment | None
    ) -> Infer | None:
        """Count the finished chunks, refill the slots that they freed, and ask for what is next."""
        slots, rows, ends = self._slots, feedback.rows, feedback.endings
        feedback.group, feedback.step_ids = group, slots.chunks[rows.at].copy()
        slots.chunks[rows.at] = step_ids = feedback.step_ids + _ONE
        if ends is None and (self._plan is not None or (assignment is None and self._idle_lasts)):
            if self._reuses:
                return Infer(rows, None, step_ids, group)
            fresh = Fresh(
                np.arange(rows.count), feedback.observation, step_ids, slots.seeds[rows.at]
            )
            return Infer(rows, fresh, step_ids, group)
        # Resetting may overwrite the final observations.
        feedback.observation = feedback.observation.take(Rows.span(0, rows.count).ids)
        batch = self._restart(NO_ROWS.ids if ends is None else rows.ids[ends.positions], assignment)
        ready = rows.ids if isinstance(rows.at, slice) else np.sort(rows.ids)
        if assignment is not None:
            ready = np.union1d(ready, assignment.slots)
        if batch is None and not self._reuses:
            batch = self._driver.reset(NO_ROWS.ids)
        return self._request(group, ready, batch, self._reuses)

    def _restart(self, freed: np.ndarray, assignment: Assignment | None) -> Observation | None:
        """Start what episodes there are for free slots. Returns the new batch if any started."""
        if self._plan is not None:
            ids, seeds = self._plan.take(freed)
            started = freed[: len(ids)]
        elif assignment is not None:
            started, ids, seeds = assignment.slots, assignment.episode_ids, assignment.seeds
            if (started >= self._driver.num_envs).any() or self._slots.playing[started].any():
                raise ProtocolError("the server assigned an episode to a slot that is not idle")
        else:
            return None
        if not len(started):
            return None
        self._slots.start(started, ids, seeds)
        return self._driver.reset(started)

    def _request(
        self, group: int, ready: np.ndarray, batch: Observation | None, reuses: bool
    ) -> Infer | None:
        """Ask for those of the `ready` slots that have an episode, unless the group is done."""
        slots, idle = self._slots, None
        rows = Rows.of(ready[slots.playing.take(ready)])
        if self._plan is None:
            idle = self._groups.idle(group, if_changed=self._idle_lasts and rows.count > 0)
        elif not rows.count:
            return None
        step_ids = slots.chunks[rows.at]
        infer = Infer(rows, None, step_ids, group, idle)
        if len(sent := (step_ids == 0).nonzero()[0] if reuses else np.arange(rows.count)):
            assert batch is not None
            ids = rows.ids[sent]
            observation = self._driver.with_images(batch.take(ids), ids)
            infer.fresh = Fresh(sent, observation, step_ids[sent], slots.seeds[ids])
        return infer

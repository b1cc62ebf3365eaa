"""Runs workers in processes of their own, and replaces those that crash or hang."""

import collections
import contextlib
import logging
import logging.handlers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from plugrl_env_client.envs.gl_backend import gpu_variables
from plugrl_env_client.runner.parcel import Parcel
from plugrl_env_client.runner.reports import Report
from plugrl_env_client.runner.run import Job, identity, run_worker
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.console import note, route_logs
from plugrl_protocol.common.processes import (
    Awaited,
    Children,
    Crash,
    Post,
    exported,
    reuse_freed_memory,
    usable_cores,
)

_log = logging.getLogger(__name__)
_THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "NUMBA")
_MOST_CRASHES, _MOST_LOSSES = 3, 10
"""Of one worker, with no episode finished in between. An env can also bring its nodes down."""
_BUILD_PATIENCE, _GRACE_S = 10, 5


@dataclass
class _Place:
    """What outlasts a worker's process."""

    job: Job
    patience_s: float
    crashes: int = 0
    losses: int = 0

    @property
    def name(self) -> str:
        return f"Worker {self.job.process_id}"

    @property
    def variables(self) -> dict[str, str]:
        gpus = self.job.config.render_gpus
        return gpu_variables(gpus[self.job.process_id % len(gpus)]) if gpus else {}


class Pool:
    """`take` gets every report, and `retire` the id of a worker that is about to be replaced."""

    def __init__(
        self, jobs: Sequence[Job], take: Callable[[Report], None], retire: Callable[[int], None]
    ) -> None:
        self._runner, self._take, self._retire = jobs[0].config.runner, take, retire
        self._places = {job.process_id: _Place(job, self._runner.hang_timeout) for job in jobs}
        self._waiting = collections.deque(self._places.values())
        self._building: set[int] = set()
        self._is_run_over = False

    def run(self, signals: Signals) -> None:
        if self._runner.start_method == "inline":
            with exported(self._waiting[0].variables):
                run_worker(self._waiting[0].job, signals, self._take)
            return
        with self._host(signals) as self._children, self._children:
            self._start_waiting()
            for message in self._children.messages():
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).handle(message)
                elif isinstance(message, Crash):
                    self._replace(message)
                else:
                    self._hear(message)
                self._start_waiting()

    @contextlib.contextmanager
    def _host(self, signals: Signals) -> Iterator[Children]:
        job = self._waiting[0].job
        if (address := job.config.ray_address) is None:
            with exported(_thread_limits(usable_cores() / len(self._places))):
                yield Children(signals, _GRACE_S)
            return
        from plugrl_env_client.runner.cluster.joining import joined

        with joined(address, signals):
            from plugrl_env_client.runner.cluster.children import RayChildren

            yield RayChildren(signals, _GRACE_S, job, _thread_limits(job.config.ray_cpus))

    def _start_waiting(self) -> None:
        is_open = not (self._is_run_over or self._children.is_ending)
        while is_open and self._waiting and not (self._runner.use_env_lock and self._building):
            place = self._waiting.popleft()
            arguments = Parcel(place.job).open, place.variables
            self._children.start(place.name, self._runner.start_method, _work, *arguments)
            self._children.expect(place.name, _BUILD_PATIENCE * place.patience_s)
            self._building.add(place.job.process_id)

    def _hear(self, report: Report) -> None:
        self._take(report)
        place, progress = self._places[report.process_id], report.progress
        if report.process_id in self._building:
            self._building.remove(report.process_id)
            self._children.expect(place.name, place.patience_s)
        if progress.server:
            place.job = replace(place.job, server=identity(progress.server))
        ids = [block.outcomes.ids for block in report.blocks]
        ids += [x.episode.ids for x in report.recordings if x.episode]
        if ids:
            place.crashes = place.losses = 0
        if progress.planned is None and progress.next_id:  # With no id, there is no plan yet.
            place.job.remaining.close_gaps(progress.next_id)
        elif progress.planned is not None and ids:
            place.job.remaining.strike(np.concatenate(ids))
        if progress.is_run_over and not self._is_run_over:
            self._is_run_over = True
            self._hurry()
        elif self._is_run_over and not (progress.is_connected or progress.is_run_over):
            self._children.dismiss(place.name)

    def _hurry(self) -> None:
        """Those that are still building would only wait for a server that has finished."""
        for process_id in self._building:
            self._children.dismiss(self._places[process_id].name)

    def _replace(self, crash: Crash) -> None:
        place = next(place for place in self._places.values() if place.name == crash.name)
        self._building.discard(place.job.process_id)
        place.crashes += not crash.is_lost
        place.losses += crash.is_lost
        place.patience_s *= 1 + crash.hung  # The env may only be slow.
        if place.crashes >= _MOST_CRASHES or place.losses >= _MOST_LOSSES:
            hint = "; if the env is only slow, raise --runner.hang-timeout" * crash.hung
            count = place.crashes + place.losses
            more = f". That is {count} failures with no episode in between{hint}"
            self._children.end_all(crash.error(more))
            return
        _log.warning("%s %s; replacing it", crash.name, crash.how)
        if crash.traceback:
            note(crash.traceback.rstrip())
        self._retire(place.job.process_id)
        self._waiting.append(place)


def _thread_limits(cores: float) -> dict[str, str]:
    names = (f"{library}_NUM_THREADS" for library in _THREAD_VARIABLES)
    return {name: os.environ.get(name, str(max(1, int(cores)))) for name in names}


def _work(
    open_job: Callable[[], Job], variables: dict[str, str], signals: Signals, post: Post
) -> None:
    reuse_freed_memory()
    os.environ.update(variables)  # First, as opening the job imports the env.
    with signals.impatient():
        job = open_job()
    prefix = f"[worker {job.process_id}] " * (job.config.num_procs > 1)
    route_logs(job.config.log_level, _Forward(post, prefix))
    run_worker(job, signals, lambda x: post(Awaited(x) if x.progress.is_one_off else x))


class _Forward(logging.handlers.QueueHandler):
    def __init__(self, post: Post, prefix: str) -> None:
        logging.Handler.__init__(self)
        self._post = post
        self.setFormatter(logging.Formatter(f"{prefix}%(message)s"))

    def enqueue(self, record: logging.LogRecord) -> None:
        self._post(record)

"""Runs workers in processes of their own, and brings their reports and log lines back."""

import ctypes
import logging
import logging.handlers
import os
from collections.abc import Callable, Sequence

from plugrl_env_client.runner.reports import Report
from plugrl_env_client.runner.run import Job, run_worker
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.console import route_logs
from plugrl_protocol.common.processes import Children, Post, usable_cores

_THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "NUMBA")


def run_workers(
    job: Job, process_ids: Sequence[int], signals: Signals, take: Callable[[Report], None]
) -> None:
    if job.config.num_procs == 1:
        run_worker(job, 0, signals, take)
        return
    runner = job.config.runner
    for library in _THREAD_VARIABLES:
        share = max(1, usable_cores() // len(process_ids))
        os.environ.setdefault(f"{library}_NUM_THREADS", str(share))
    with Children(signals, runner.start_method, grace_s=5) as children:
        job.run_over = children.context.RawValue(ctypes.c_bool)
        if runner.use_env_lock:
            job.env_lock = children.context.Lock()
        for process_id in process_ids:
            children.start(f"Worker {process_id}", _work, job, process_id)
        for message in children.messages():
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            else:
                take(message)


def _work(job: Job, process_id: int, signals: Signals, post: Post) -> None:
    route_logs(job.config.log_level, _Forward(post, process_id))
    run_worker(job, process_id, signals, post)


class _Forward(logging.handlers.QueueHandler):
    def __init__(self, post: Post, process_id: int) -> None:
        logging.Handler.__init__(self)
        self._post = post
        self.setFormatter(logging.Formatter(f"[worker {process_id}] %(message)s"))

    def enqueue(self, record: logging.LogRecord) -> None:
        self._post(record)

"""`Children` whose processes are on Ray's nodes. A thread for each stands in for it here."""

import contextlib
import functools
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from plugrl_env_client.config import LOCAL_CLUSTER, ClientConfig
from plugrl_env_client.runner.cluster import joining
from plugrl_env_client.runner.cluster.keeper import Keeper
from plugrl_env_client.runner.cluster.luggage import Arrivals, Luggage, Piece
from plugrl_env_client.runner.reports import Report
from plugrl_env_client.runner.run import Job
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.console import note
from plugrl_protocol.common.processes import Awaited, Children, Crash
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import API_KEY_VARIABLE

_log = logging.getLogger(__name__)
_TICK_S, _SLOW_S, _CLEAR_S = 0.25, 20, 2


class RayChildren(Children):
    """`job` is any of the run's, and `variables` are set for each worker."""

    def __init__(
        self, signals: Signals, grace_s: float, job: Job, variables: dict[str, str]
    ) -> None:
        super().__init__(signals, grace_s)
        config = job.config
        joining.require_reachable_server(config)
        if joining.room_for(config) < config.num_procs:
            if config.ray_address == LOCAL_CLUSTER:  # Any other may grow.
                raise PlugRLError(f"This machine is too small for Ray: {joining.shortage(config)}")
            _log.warning("Waiting for Ray to find room: %s", joining.shortage(config))
        # As an argument of a call. Ray logs and keeps a runtime environment, and an actor's own.
        key = {name: os.environ[name] for name in [API_KEY_VARIABLE] if name in os.environ}
        self._site, self._luggage = _Site(config, variables | key), Luggage(job)
        self._steps: dict[int, int] = {}

    def __exit__(self, *_: object) -> None:
        for pipe in self._children:  # Nothing reads them now, and a stand-in may be writing.
            pipe.close()
        super().__exit__()

    def start(self, name: str, method: str, target: Callable[..., None], *args: Any) -> None:
        pipe, far_end = multiprocessing.Pipe()
        work = pickle.dumps(functools.partial(self._luggage.visit, target, *args))
        self.adopt(pipe, stand_in := _StandIn(name, work, far_end, self._site))
        stand_in.start()

    def messages(self) -> Iterator[Any]:
        for message in super().messages():
            if isinstance(message, Report):
                steps = message.progress.timing.env_steps
                if steps != self._steps.get(message.process_id, 0):
                    self._steps[message.process_id] = steps
                    self._site.stepped_at = time.monotonic()
            if message is not None:  # Which only shows that a worker has not hung.
                yield message


class _Site:
    """What the stand-ins share."""

    def __init__(self, config: ClientConfig[Any], variables: dict[str, str]) -> None:
        self.config, self.variables = config, variables
        self.stepped_at = 0.0
        self._keepers: dict[str, Any] = {}
        self._class: Any = ray.remote(
            num_cpus=config.ray_cpus, num_gpus=config.ray_gpus, max_restarts=-1
        )(Keeper)

    def keeper(self, name: str) -> Any:
        """A replacement has the keeper of the worker before it, wherever Ray has restarted that."""
        if name not in self._keepers:
            self._keepers[name] = self._class.remote()
        return self._keepers[name]

    def release(self, name: str, clears: bool) -> None:
        keeper = self._keepers.pop(name)
        ray.wait([keeper.clear.remote()], timeout=_CLEAR_S * clears)
        ray.kill(keeper)


class _Ended(Exception):
    pass


class _StandIn(threading.Thread):
    """Has what `Children` uses of a process, and passes on what the real one posts."""

    def __init__(self, name: str, work: bytes, pipe: Any, site: _Site) -> None:
        super().__init__(name=name, daemon=True)
        self.pid: str | None = None
        self.exitcode: int | None = None
        self._work, self._pipe, self._site = work, pipe, site
        self._keeper = site.keeper(name)
        self._is_terminated = self._is_killed = False

    def terminate(self) -> None:
        self._is_terminated = True

    def kill(self) -> None:
        self._is_killed = True

    def run(self) -> None:
        code, is_restarting = -signal.SIGKILL.value, False
        with self._pipe, contextlib.suppress(_Ended, ConnectionError, EOFError):
            try:
                self.pid = self._place()
                note(f"{self.name} is pid {self.pid}")
                code = self._relay()
            except PlugRLError as error:
                self._pipe.send(error)
            except RayError as error:
                is_restarting = isinstance(error, RayActorError)
                how = f"(pid {self.pid}) was lost with its node or its Ray actor"
                self._pipe.send(Crash(self.name, how, str(error), is_lost=True))
            finally:
                self.exitcode = code
                if not is_restarting:
                    self._site.release(self.name, clears=self.pid is not None)

    def _place(self) -> str:
        site, began, has_warned = self._site, time.monotonic(), False
        start = self._keeper.start.options(max_task_retries=-1)
        call = start.remote(self.name, self._work, site.variables)
        while not self._is_ready(call):
            if self._is_terminated:
                raise _Ended
            self._pipe.send(None)
            # While other workers step, they may yet finish and leave their room.
            if time.monotonic() - max(began, site.stepped_at) > site.config.ray_timeout:
                raise PlugRLError(
                    f"Ray did not place {self.name} within --ray-timeout "
                    f"{site.config.ray_timeout:g}: {joining.shortage(site.config)}"
                )
            if not has_warned and time.monotonic() - began > _SLOW_S:
                has_warned = True
                _log.warning("%s is waiting: %s", self.name, joining.shortage(site.config))
        try:
            return str(ray.get(call))
        except RayError as error:
            note(str(error))
            raise PlugRLError(
                f"Ray cannot start {self.name} ({joining.gist(error)}); each node needs the same "
                "Python, Ray and PlugRL as this machine"
            ) from None

    def _relay(self) -> int:
        arrivals, answers, has_terminated = Arrivals(str(self._site.config.exp_name)), False, False
        while True:
            terminates = self._is_terminated and not has_terminated
            call = self._keeper.exchange.remote(answers, terminates)
            answers, has_terminated = False, has_terminated or terminates
            while not self._is_ready(call):
                pass
            posted, code = ray.get(call)
            for message in map(pickle.loads, posted):
                if isinstance(message, Piece):
                    arrivals.add(message)
                    message = None
                arrivals.claim(message)
                self._pipe.send(message)
                if isinstance(message, Awaited):
                    self._pipe.recv()
                    answers = True
            if code is not None:
                return int(code)

    def _is_ready(self, call: Any) -> bool:
        if self._is_killed:
            raise _Ended
        return bool(ray.wait([call], timeout=_TICK_S)[0])

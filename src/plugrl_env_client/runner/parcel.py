"""Carries a job to a spawned worker, even if no import would register its env there."""

import contextlib
import pickle
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym

from plugrl_env_client.runner.run import Job
from plugrl_env_client.utils.registration import Family, enter
from plugrl_protocol.errors import PlugRLError


class Parcel:
    """Holds the job in two ways, as only the worker can tell which of them works.

    An env that is imported by name may use anything, such as a C library. One from a notebook, a
    function or a script's guarded part must travel by value. A forked worker needs neither.
    """

    def __init__(self, job: Job) -> None:
        self._job: Job | None = job
        self._uid, self._problem = job.family.uid, ""
        self._by_name = self._by_value = self._gym_spec = b""

    def __getstate__(self) -> dict[str, Any]:
        job = self._job
        assert job is not None
        with contextlib.suppress(Exception):
            self._by_name = pickle.dumps(job)
        try:
            self._by_value = cloudpickle.dumps(vars(job) | {"family": vars(job.family)})
            if spec := gym.registry.get(task_of(job)):
                self._gym_spec = cloudpickle.dumps(spec)
        except Exception as error:
            self._problem = str(error)
        return vars(self) | {"_job": None}

    def open(self) -> Job:
        job = self._job or self._unpack()
        if self._gym_spec and task_of(job) not in gym.registry:
            gym.registry[task_of(job)] = pickle.loads(self._gym_spec)
        return job

    def _unpack(self) -> Job:
        with contextlib.suppress(Exception):
            return pickle.loads(self._by_name)
        try:
            fields = pickle.loads(self._by_value)
        except Exception as error:
            raise PlugRLError(
                f"Cannot send {self._uid} to a worker ({self._problem or error}); register it "
                "at the top level of a file that calls main() only under "
                '`if __name__ == "__main__":`, or pass --runner.start-method inline'
            ) from None
        return Job(**fields | {"family": enter(Family(**fields["family"]))})


def task_of(job: Job) -> str:
    """For `gym-v1`, an id that the program may have registered with Gymnasium itself."""
    return str(getattr(job.config.env, "name", None))

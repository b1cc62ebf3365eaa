"""Compiles a task's functions into loops over a batch."""

import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from plugrl_env_client.envs.classic import tasks
from plugrl_protocol import seeds

# Nothing here allocates, so reference counts (`_nrt`) would only cost atomic writes in every row.
# `contract` allows fused multiply-adds, and changes nothing about NaN or infinity.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": {"contract"}}
_inlined = register_jitable(forceinline=True, **_OPTIONS)

# The loops close over plain functions, which enter Numba's cache key by name. Jitted functions
# would enter it by an id that is new in each process.
for _, _function in inspect.getmembers(tasks, inspect.isfunction):
    _inlined(_function)

# Numba widens integers, but the hash needs its products to wrap at 32 bits.
_mix = numba.njit(locals={"x": types.uint32})(seeds.mix)

# Numba notices edits to this file only, so the other sources go into the names of cache files.
_SOURCES = zlib.crc32((inspect.getsource(tasks) + inspect.getsource(seeds)).encode())

_INDICES = types.Array(types.int64, 1, "A", readonly=True)
_STATES, _OBSERVATIONS = types.float64[:, ::1], types.float32[:, ::1]
_FLOATS, _FLAGS = types.float64[::1], types.boolean[::1]
_BATCH = (_STATES, _OBSERVATIONS, types.int64[::1])


class Kernels(NamedTuple):
    """`restart` and `step` update a batch's states, observations and step counts in place."""

    draw: Callable[..., None]
    restart: Callable[..., None]
    step: Callable[..., int]


@functools.cache
def compile_task(task: tasks.Task, choices: int) -> Kernels:
    """`choices` is the number of discrete actions, or 0 if the action is continuous."""
    advance, observe, start = task.advance, task.observe, task.start

    def draw(episode_seeds: np.ndarray, starts: np.ndarray) -> None:
        for i, seed in enumerate(episode_seeds):
            bits = np.uint32(~seed)  # Inverted, to be unrelated to the policy's noise.
            for j, (low, high) in enumerate(start):
                bits = np.uint32(_mix(np.uint32(bits + seeds.KEY_STRIDE)))
                starts[i, j] = low + (high - low) * (bits / 2**32)

    def restart(
        states: np.ndarray,
        latest: np.ndarray,
        elapsed: np.ndarray,
        rows: np.ndarray,
        starts: np.ndarray,
    ) -> None:
        for i, row in enumerate(rows):
            state = starts[i]
            _put(states, row, state)
            _put(latest, row, observe(state))
            elapsed[row] = 0

    def step(
        states: np.ndarray,
        latest: np.ndarray,
        elapsed: np.ndarray,
        limit: int,
        rows: np.ndarray,
        actions: np.ndarray,
        observations: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> int:
        """Return -1, or else the place of a bad row or action, having stepped nothing."""
        for i in range(len(rows)):
            action = actions[i]
            if not 0 <= rows[i] < len(states):
                return i
            if choices and not (0 <= action < choices and action == np.floor(action)):
                return i
        for i in range(len(rows)):
            row = np.uint64(rows[i])  # Unsigned indices skip the code for negative ones.
            state, reward, ended = advance(states[row], actions[i])
            observation = observe(state)
            _put(states, row, state)
            _put(latest, row, observation)
            _put(observations, i, observation)
            elapsed[row] += 1
            rewards[i], terminated[i], truncated[i] = reward, ended, elapsed[row] >= limit
        return -1

    name = advance.__name__
    results = (_OBSERVATIONS, _FLOATS, _FLAGS, _FLAGS)
    return Kernels(
        _compile(name, draw, (_INDICES, _STATES)),
        _compile(name, restart, (*_BATCH, _INDICES, _STATES)),
        _compile(name, step, (*_BATCH, types.int64, _INDICES, _FLOATS, *results)),
    )


@_inlined
def _put(array: np.ndarray, row: int, values: tasks.State) -> None:
    for column in range(len(values)):
        array[row, column] = values[column]


def _compile(task_name: str, loop: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Compile now and for one signature, so that no call ever waits for the compiler."""
    loop.__qualname__ = f"{task_name}_{loop.__name__}_{_SOURCES:08x}"
    try:
        return numba.njit(signature, cache=True, **_OPTIONS)(loop)
    except (RuntimeError, OSError):  # There is no folder that Numba can write its cache to.
        return numba.njit(signature, **_OPTIONS)(loop)

"""Resets, steps and draws a vector env, whichever of the optional abilities it has."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from plugrl_env_client.envs.base_env import BaseEnv, Observation, StepResult
from plugrl_env_client.runner.contract import Contract
from plugrl_env_client.runner.painter import Painter
from plugrl_env_client.runner.slots import Slots
from plugrl_env_client.utils.spaces import ARRAY_SPACES, bounds_of
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.rows import Rows, any_of
from plugrl_protocol.spaces import ActionSpace

if TYPE_CHECKING:
    from plugrl_env_client.recorder.recorder import Recorder


class Driver:
    """`task` is what the env is set to play. Any other text names an episode's own task."""

    def __init__(
        self,
        env: Any,
        uid: str,
        task: str | None,
        slots: Slots,
        painter: Painter,
        recorder: "Recorder | None",
    ) -> None:
        self.name = f"{uid} ({task})" if task else uid
        self.num_envs: int = env.num_envs
        self.with_images = painter.complete
        self._env, self._task, self._slots, self._recorder = env, task, slots, recorder
        base: BaseEnv = env.unwrapped
        # An env that writes `step` means it to run, even if a parent class can step rows.
        self.steps_rows = type(base).step is BaseEnv.step
        self.min_group_size, self.task_period = base.min_group_size, base.task_period
        self.rows_interact = base.rows_interact
        self._resets_lazily, self._drawn = base.resets_lazily, painter.drawn
        self.action_space = describe_space(env.single_action_space, self.name)
        self.action_dtype: np.dtype = env.single_action_space.dtype
        self._latest: Observation | None = None
        self._ended = np.zeros(self.num_envs, bool)
        self._contract, self._checks = Contract(self.name), True
        # A subclass does not inherit the trust.
        self._is_trusted = vars(type(base)).get("is_trusted", False)
        painter.check_first = self._contract.frames

    def reset(self, slots: np.ndarray) -> Observation:
        """Start the episodes that `slots` hold. Returns the whole batch, less deferred images."""
        ids, seeds = self._slots.episode_ids, self._slots.seeds
        if self._latest is None:
            result = self._first_reset(slots)
        elif len(slots) or self.steps_rows:
            options = {"episode_ids": ids[slots], "episode_seeds": seeds[slots]}
            result = self._env.reset(options=options | {"reset_indices": slots.copy()})
            self._ended[slots] = False
            self._drawn.clear()
        else:
            return self._latest
        if self._checks:
            self._contract.reset(result, self.num_envs)
        self._latest = batch = result[0]
        text = batch.text
        if self._slots.has_tasks or not (
            text is None or (type(text) is str and text == self._task)
        ):
            self._slots.name_tasks(slots, text)
        if self._recorder and len(started := slots[self._slots.playing[slots]]):
            self._recorder.started(started, ids[started], batch)
        return batch

    def _first_reset(self, slots: np.ndarray) -> Any:
        """Rows that must be reset, with no episode of their own, borrow the first one's start."""
        ids, seeds, idle = self._slots.episode_ids, self._slots.seeds, ~self._slots.playing
        ids[idle], seeds[idle] = ids[slots[0]], seeds[slots[0]]
        rows = slots.copy() if self._resets_lazily else np.arange(self.num_envs)
        options = {"episode_ids": ids[rows], "episode_seeds": seeds[rows]}
        options |= {"reset_indices": rows} if self._resets_lazily else {}
        return self._env.reset(seed=int(seeds[slots[0]]), options=options)

    def step(self, rows: Rows, actions: np.ndarray) -> StepResult:
        """Step `rows`, which must be all of them unless the env steps rows."""
        recorder = self._recorder
        given = actions.copy() if recorder and recorder.keeps_actions else actions
        if self.steps_rows:
            result = self._env.step_rows(rows.ids, given)
        else:
            if any_of(self._ended):
                self.reset(self._ended.nonzero()[0])  # Idle rows: they must be stepped too.
            result = self._env.step(given)
        if self._checks:
            self._contract.step(result, rows.count)
            self._checks = not self._is_trusted
        observation, rewards, terminated, truncated, info = result
        terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        if not self.steps_rows:
            self._latest, self._ended = observation, terminated | truncated
        info = info if isinstance(info, dict) else {}
        result = observation, np.array(rewards, np.float64), terminated, truncated, info
        if recorder:
            self._drawn.clear()
            recorder.stepped(rows, self._slots.playing, actions, result)
        return result


def describe_space(space: gym.Space[Any], name: str) -> ActionSpace:
    if not isinstance(space, ARRAY_SPACES):
        raise PlugRLError(f"{name}: an action must be one array, which {space} is not")
    low, high = (
        tuple(value if np.isfinite(value) else None for value in bound)
        for bound in bounds_of(space).tolist()
    )
    return ActionSpace(tuple(space.shape or ()), low, high, np.dtype(space.dtype).kind != "f")

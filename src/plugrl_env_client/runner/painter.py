"""Draws the frames that an env renders on demand, for the policy and for the recorder."""

import time
from collections.abc import Callable

import numpy as np

from plugrl_env_client.envs.base_env import BaseEnv, Observation
from plugrl_env_client.runner.reports import Timing
from plugrl_protocol.observation import join_arrays

Frames = dict[str, np.ndarray]


def draws_on_demand(env_class: type[BaseEnv]) -> bool:
    return env_class.render_rows is not BaseEnv.render_rows


class Painter:
    """With `for_video_only`, the env renders only because it is filmed, so nothing is sent."""

    def __init__(self, env: BaseEnv, timing: Timing, for_video_only: bool) -> None:
        self._env, self._timing = env, timing
        self._draws = env.defer_images = draws_on_demand(type(env))
        self.check_first: Callable[[Frames, int], None] | None = None
        self.sends_frames = self._draws and not for_video_only
        self.takes_snapshots = self._draws and type(env).snapshot_rows is not BaseEnv.snapshot_rows
        self.drawn: dict[int, Frames] = {}
        """What the recorder has drawn, by slot. Whoever steps or resets the env clears it."""

    def complete(self, observation: Observation, slots: np.ndarray) -> Observation:
        """Add the frames to an observation of `slots` that is about to be sent."""
        if self.sends_frames and (frames := self._draw(slots)):
            return Observation(observation.images | frames, observation.states, observation.text)
        return observation

    def draw_one(self, slot: int) -> Frames:
        """A copy, which also spares drawing the same moment again for the policy."""
        if self._draws and slot not in self.drawn:
            self.drawn[slot] = self._copied(self._env.render_rows, np.array([slot]))
        return self.drawn.get(slot, {})

    def _draw(self, slots: np.ndarray) -> Frames:
        if not self.drawn or not any(slot in self.drawn for slot in slots.tolist()):
            return self._timed(self._env.render_rows, slots)
        return join_arrays([self.draw_one(slot) for slot in slots.tolist()])

    def snapshot(self, slot: int) -> np.ndarray:
        return self._env.snapshot_rows(np.array([slot])).copy()

    def draw_snapshot(self, snapshot: np.ndarray) -> Frames:
        return self._copied(self._env.render_snapshots, snapshot)

    def _copied(self, render: Callable[[np.ndarray], Frames], what: np.ndarray) -> Frames:
        return {key: frames.copy() for key, frames in self._timed(render, what).items()}

    def _timed(self, render: Callable[[np.ndarray], Frames], what: np.ndarray) -> Frames:
        began = time.perf_counter()
        frames = render(what)
        self._timing.render_s += time.perf_counter() - began
        if check := self.check_first:
            self.check_first = None
            check(frames, len(what))
            if not frames:  # Its rendering is switched off.
                self._draws = self.sends_frames = self.takes_snapshots = False
        return frames

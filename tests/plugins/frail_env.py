"""An env that fails on demand. Commands take it by its path."""

import ctypes
import os
import signal
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_env_client.envs.base_env import BaseEnv, BaseEnvConfig, Observation
from plugrl_env_client.utils.registration import register_env, register_env_config

FAULTS = {
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raise": lambda: 1 / 0,
    "exit": sys.exit,
    "hang": lambda: time.sleep(999),
    # First where Python swallows exceptions.
    "finalize": lambda: [weakref.finalize(set(), time.sleep, 999), time.sleep(999)],
    # In C, holding the GIL, and deaf to signals.
    "lock": lambda: [signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()), _sleep(999)],
}


def _sleep(seconds):
    ctypes.PyDLL(None).sleep(seconds)


@register_env_config("frail-v1")
@dataclass
class FrailConfig(BaseEnvConfig):
    faults: tuple[str, ...] = ()
    """Each is HOW@build or HOW@EPISODE, and strikes once, leaving a file of that name."""
    always: bool = False
    step_seconds: float = 0.0
    images: bool = False


@register_env("frail-v1")
class FrailEnv(BaseEnv):
    """Episodes last 3 to 8 steps, but every tenth 40. Returns depend on seeds and actions."""

    def __init__(self, config, num_envs=1, process_id=None, total_processes=None):
        super().__init__(config, num_envs, process_id, total_processes)
        self.single_action_space = Discrete(2)
        self.ids, self.seeds, self.t = np.zeros((3, num_envs), np.int64)
        self.note("building")
        self.strike(["build"])
        self.note("built")

    def note(self, what):
        with Path("builds.txt").open("a") as file:
            print(what, os.getpid(), file=file)

    def strike(self, places):
        for fault in self.config.faults:
            how, place = fault.split("@")
            if place in places and (self.config.always or not Path(fault).exists()):
                Path(fault).touch()
                FAULTS[how]()

    def observe(self, rows):
        frames = np.zeros((len(rows), 8, 8, 3), np.uint8)
        images = {"camera": frames} if self.config.images else {}
        return Observation(images, {"obs": self.t[rows, None] / 10})

    def reset(self, *, seed=None, options=None):
        rows = options.get("reset_indices", slice(None))
        self.ids[rows], self.seeds[rows] = options["episode_ids"], options["episode_seeds"]
        self.t[rows] = 0
        return self.observe(self.all_rows), {}

    def step_rows(self, rows, actions):
        time.sleep(self.config.step_seconds)
        self.t[rows] += 1
        ids, seeds, t = self.ids[rows], self.seeds[rows], self.t[rows]
        self.strike(list(map(str, ids[t == 2])))
        ended = t == np.where(ids % 10 == 0, 40, 3 + seeds % 6)
        return self.observe(rows), actions * t + seeds % 97 / 97, ended, t < 0, {}

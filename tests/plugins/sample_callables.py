"""Targets for python-policy. A row's first state tells them what to do."""

import collections
import json
import sys
import time
from pathlib import Path

import numpy as np

from plugrl_protocol.errors import PlugRLError

STALL, RAISE, EXIT, COMPLAIN, NAN, ALONE = range(1, 7)


def obey(observation):
    """Answers each row with its order and the size of its batch."""
    orders = observation["states"]["obs"][:, 0]
    if STALL in orders:
        Path("stalled").touch()
        while not Path("go").exists():
            time.sleep(0.01)
        Path("go").unlink()
        Path("stalled").unlink()
    if RAISE in orders:
        raise KeyError("a secret of the model")
    if ALONE in orders and len(orders) > 2:
        raise MemoryError("too many rows")
    if EXIT in orders:
        sys.exit("a secret of the model")
    if COMPLAIN in orders:
        raise PlugRLError("a secret of the model")
    answers = np.where(orders == NAN, np.nan, orders), np.full(len(orders), len(orders))
    return np.stack(answers, 1)[:, None]


def obey_with_state(observation, env_ids):
    return obey(observation)


class Witness:
    """Counts each env's calls, as a recurrent policy would, and writes down what it is told."""

    def __init__(self):
        self.counts = collections.Counter()

    def __call__(self, observation, env_ids, episode_starts):
        for env, start, (t,), text in zip(
            env_ids.tolist(),
            episode_starts.tolist(),
            observation["states"]["t"].tolist(),
            observation["text"].tolist(),
            strict=True,
        ):
            self.counts[env] = 0 if start else self.counts[env] + 1
            self._note(env=env, start=start, t=t, count=self.counts[env], text=text)
        for x in (env_ids, episode_starts, *observation["states"].values()):
            x[:] = 0  # They are its own.
        return np.zeros((len(env_ids), 2, 3))

    def forget(self, env_ids):
        self._note(forgotten=env_ids.tolist())

    def _note(self, **row):
        with Path("runs/witness.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


class NeedsWeights:
    def __init__(self, weights):
        self.weights = weights


def needs_more(observation, temperature):
    return temperature

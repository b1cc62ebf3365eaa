"""Notes what the learner of `soak.py` receives, and checks those notes.

    python soak_witness.py FILE ARGS

runs `plugrl-run-server ARGS`, with each observation's mark carried beside the policy's inputs.
"""

import sys
from pathlib import Path

import numpy as np

from plugrl_server.algorithm.on_policy_algorithm import PPOConfig
from plugrl_server.cli import main
from plugrl_server.policy.base import Inputs

ID, STEP, ACTION = 0, 1, slice(2, 4)
ROW = np.dtype(
    [("slot", "i8"), ("ended", "?"), ("action", "f4", 2), ("mark", "f8", 4), ("next", "f8", 4)]
)


def install(file):
    select, build = Inputs.select, PPOConfig.learner

    def select_with_mark(self, observation):
        return select(self, observation) | {"mark": observation.states["mark"]}

    def build_witnessed(*args):
        learner = build(*args)
        learn = learner.learn

        def note_and_learn(batch, step):
            rows = np.zeros(len(batch), ROW)
            rows["slot"], rows["ended"] = batch.slot, batch.terminated | batch.truncated
            rows["action"] = batch.notes["action"][:, 0].clip(-1, 1)
            rows["mark"] = batch.observation.pop("mark")
            rows["next"] = batch.next_observation.pop("mark")
            with file.open("ab") as stream:
                rows.tofile(stream)
            return learn(batch, step)

        learner.learn = note_and_learn
        return learner

    Inputs.select, PPOConfig.learner = select_with_mark, build_witnessed


def read(files):
    """The rows of all of a server's lives, each of which numbers its slots anew."""
    lives = [np.fromfile(file, ROW) for file in files if file.exists()]
    for number, rows in enumerate(lives):
        rows["slot"] = rows["slot"] * len(lives) + number
    return np.concatenate(lives)


def _neighbours(rows):
    """Pairs of row numbers that follow each other in one episode."""
    order = np.lexsort((rows["mark"][:, STEP], rows["mark"][:, ID]))
    same = np.diff(rows["mark"][order, ID]) == 0
    return order[:-1][same], order[1:][same]


def gaps(rows):
    """The rows on both sides of each place where some of an episode's steps were lost."""
    earlier, later = _neighbours(rows)
    is_gap = rows["mark"][later, STEP] > rows["next"][earlier, STEP]
    return earlier[is_gap], later[is_gap]


def audit(rows):
    """Counts of what must never be."""
    from plugrl_server.algorithm.returns import NO_ROW, link_rows

    mark, following = rows["mark"], rows["next"]
    earlier, later = _neighbours(rows)
    is_one_step = (
        (following[:, ID] == mark[:, ID])
        & (following[:, STEP] == mark[:, STEP] + 1)
        & np.isclose(following[:, ACTION], rows["action"], atol=1e-6).all(1)
    )
    # These are the links along which PPO sums its advantages.
    after = link_rows(rows["slot"], rows["ended"])[1]
    is_misjoined = (after != NO_ROW) & (following != mark[after]).any(1)
    return {
        "stored twice": np.count_nonzero(mark[earlier, STEP] == mark[later, STEP]),
        "joined across a gap": np.count_nonzero(is_misjoined),
        "not one step of one episode": np.count_nonzero(~is_one_step),
        "from garbage": np.count_nonzero(mark[:, ID] == 0),
    }


def forgeries(rows):
    """For each of the audit's counts, a copy of `rows` with such a fault put in."""
    (earlier, *_), (later, *_) = gaps(rows)
    joined, leaping, foreign = rows.copy(), rows.copy(), rows.copy()
    joined["slot"][later] = rows["slot"][earlier]
    leaping["next"][earlier] = rows["mark"][later]
    foreign["mark"][0] = 0
    return {
        "stored twice": np.append(rows, rows[0]),
        "joined across a gap": joined,
        "not one step of one episode": leaping,
        "from garbage": foreign,
    }


if __name__ == "__main__":
    install(Path(sys.argv[1]))
    main(sys.argv[2:])

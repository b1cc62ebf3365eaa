"""The messages of a conversation, whichever encoding carries them."""

from dataclasses import dataclass

import numpy as np

from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows
from plugrl_protocol.spaces import Announcement

PROTOCOL_VERSION = 1

REUSE = "reuse-feedback-obs"
ANNOUNCE = "announce-spaces"
EPISODES = "episode-details"
GROUPS = "env-groups"
IDENTITY = "run-identity"
ASSIGN = "assign-episodes"
PACKED = "packed-steps"
LASTING_IDLE = "lasting-idle"
STEER = "steer-episodes"
USUAL_FEATURES = REUSE, ANNOUNCE, EPISODES, GROUPS, IDENTITY, PACKED
OPENPI = "openpi"

MAX_GROUPS = 256

NORMAL, GOING_AWAY, REFUSED, TOO_BIG, SERVER_ERROR = 1000, 1001, 1008, 1009, 1011
STOP, RESYNC, FEEDBACK_TIMEOUT = "plugrl-server-stop", "plugrl-server-resync", "Feedback timeout"
FAULT = "Internal server error."

API_KEY_VARIABLE = "PLUGRL_API_KEY"


@dataclass(slots=True)
class Fresh:
    """The rows of an infer that come with an observation."""

    positions: np.ndarray
    observation: Observation
    step_ids: np.ndarray
    """Chunks that each row has finished in its episode."""
    seeds: np.ndarray | None
    """Each row's episode seed."""


@dataclass(slots=True)
class Infer:
    """Asks for a chunk of actions for each of `rows`."""

    rows: Rows
    fresh: Fresh | None = None
    """The other rows stand where their last feedback left them."""
    step_ids: np.ndarray | None = None
    group: int = 0
    idle: Rows | None = None
    """Slots that wait for the server to assign an episode."""
    announcement: Announcement | None = None


@dataclass(slots=True)
class Assignment:
    slots: np.ndarray
    episode_ids: np.ndarray
    seeds: np.ndarray


@dataclass(slots=True)
class Course:
    """Answers all of a client's requests: it drops its episodes, and starts these.

    A slot goes on by itself to the episode whose id is `stride` higher. With a stride of 0, it
    goes idle instead, until it is assigned another.
    """

    slots: np.ndarray
    episode_ids: np.ndarray
    stride: int
    seed: int
    """The base seed."""


@dataclass(slots=True)
class Action:
    """Answers an `Infer` with `chunk`, `[horizon, n, *shape]`."""

    chunk: np.ndarray
    group: int = 0
    rows: Rows | None = None
    """The order of the chunk's rows, if the server stated it."""
    assignment: Assignment | None = None


@dataclass(slots=True)
class Endings:
    """The rows of a feedback whose episodes ended. The last three are NaN where unknown."""

    positions: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    success: np.ndarray

    def columns(self) -> tuple[np.ndarray, ...]:
        flags = self.positions, self.terminated, self.truncated
        return *flags, self.returns, self.lengths, self.success

    def spread(self, column: np.ndarray, count: int) -> np.ndarray:
        """One of the columns over all `count` rows of the feedback, zero where nothing ended."""
        full = np.zeros(count, column.dtype)
        full[self.positions] = column
        return full


@dataclass(slots=True)
class Feedback:
    """What came of the chunks that just ended."""

    rows: Rows
    observation: Observation
    rewards: np.ndarray
    steps: int | np.ndarray | None
    """Env steps that the chunk ran, for all rows or for each. None: unknown."""
    endings: Endings | None = None
    step_ids: np.ndarray | None = None
    group: int = 0

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """`terminated` and `truncated` for every row."""
        ends, count = self.endings, self.rows.count
        if ends is None:
            return np.zeros(count, bool), np.zeros(count, bool)
        return ends.spread(ends.terminated, count), ends.spread(ends.truncated, count)

    @staticmethod
    def join(parts: "list[Feedback]") -> "Feedback":
        """One feedback from several that a client made, on different rows."""
        if len(parts) == 1:
            return parts[0]
        counts = [part.rows.count for part in parts]
        ended = [
            (part.endings.positions + offset, *part.endings.columns()[1:])
            for part, offset in zip(parts, np.cumsum([0, *counts]), strict=False)
            if part.endings is not None
        ]
        return Feedback(
            Rows.of(np.concatenate([part.rows.ids for part in parts])),
            Observation.join([part.observation for part in parts], counts),
            np.concatenate([part.rewards for part in parts]),
            np.concatenate([np.full(part.rows.count, part.steps) for part in parts]),
            Endings(*map(np.concatenate, zip(*ended, strict=True))) if ended else None,
        )

"""The order that a client's messages must keep, as its server sees it."""

import numpy as np

from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import Feedback, Infer
from plugrl_protocol.rows import Rows, all_of, any_of, grown

# A group's turn. After an action for no rows there is nothing to report, so either may follow.
_INFER, _ACTION, _FEEDBACK, _EITHER = "infer", "action", "feedback", "infer or feedback"


class Conversation:
    """Each group alternates `infer action feedback`, and each slot runs one chunk at a time."""

    def __init__(self) -> None:
        self.slots = 0
        """One more than the highest env index so far."""
        self.in_episode = np.zeros(0, bool)
        """Whether the slot has been observed, and its episode has not ended since."""
        self._asked, self._in_chunk = np.zeros(0, bool), np.zeros(0, bool)
        self._turns: dict[int, str] = {}

    def infer(self, infer: Infer) -> np.ndarray | None:
        """Accept an infer. Returns the slots whose episodes start with it, if it may have any."""
        turn = self._turns.get(infer.group, _INFER)
        if turn is not _INFER and turn is not _EITHER:
            raise ProtocolError(f"got infer while {turn} was due")
        rows, at, started = infer.rows, infer.rows.at, None
        if (end := rows.end if infer.idle is None else max(rows.end, infer.idle.end)) > self.slots:
            self.slots = end
            tables = self.in_episode, self._asked, self._in_chunk
            self.in_episode, self._asked, self._in_chunk = (grown(x, end) for x in tables)
        if any_of(self._asked[at]):
            raise ProtocolError("infer names an env whose chunk has had no feedback")
        if infer.fresh is not None:
            fresh = rows.ids[infer.fresh.positions]
            started = fresh[~self.in_episode[fresh]]
            self.in_episode[fresh] = True
        if not all_of(self.in_episode[at]):
            raise ProtocolError("infer reuses an observation that was never sent, or was final")
        if infer.idle is not None and any_of(self.in_episode[infer.idle.at]):
            raise ProtocolError("infer calls an env idle in the middle of its episode")
        self._asked[at] = True
        self._turns[infer.group] = _ACTION
        return started

    def action(self, group: int, rows: Rows) -> None:
        self._in_chunk[rows.at] = True
        self._turns[group] = _FEEDBACK if rows.count else _EITHER

    def feedback(self, feedback: Feedback) -> None:
        turn = self._turns.get(feedback.group, _INFER)
        if turn is not _FEEDBACK and turn is not _EITHER:
            raise ProtocolError(f"got feedback while {turn} was due")
        rows = feedback.rows
        if rows.end > self.slots or not all_of(self._in_chunk[rows.at]):
            raise ProtocolError("feedback names an env that has no chunk")
        self._asked[rows.at] = self._in_chunk[rows.at] = False
        if feedback.endings is not None:
            self.in_episode[rows.ids[feedback.endings.positions]] = False
        self._turns[feedback.group] = _INFER

    @property
    def is_stepping(self) -> bool:
        """Whether the client owes a message."""
        turns = self._turns.values()
        return _FEEDBACK in turns or _ACTION not in turns

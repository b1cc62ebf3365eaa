"""Sets of env slots."""

import functools

import numpy as np

from plugrl_protocol.errors import ProtocolError

MAX_ENVS = 2**18
"""Envs on one connection."""
_COUNTING = np.arange(MAX_ENVS)


class Rows:
    """Distinct env slots, in the order of a batch's rows.

    `table[rows.at]` selects them. For consecutive slots `at` is a slice, which is several times
    faster than `ids`, and gives a view rather than a copy.
    """

    __slots__ = ("at", "count", "end", "ids")

    def __init__(self, ids: np.ndarray, at: slice | None = None) -> None:
        self.ids = ids
        self.count = len(ids)
        self.at: slice | np.ndarray = ids if at is None else at
        self.end: int = int(ids.max()) + 1 if at is None else at.stop

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def span(start: int, stop: int) -> "Rows":
        if not 0 <= start <= stop <= MAX_ENVS:
            raise ProtocolError(f"env indices must be from 0 to {MAX_ENVS - 1}")
        return Rows(_COUNTING[start:stop], slice(start, stop))

    @staticmethod
    def of(ids: np.ndarray) -> "Rows":
        if not len(ids):
            return NO_ROWS
        first, count = int(ids[0]), len(ids)
        if int(ids[-1]) - first == count - 1 and (count < 3 or all_of(ids[1:] > ids[:-1])):
            return Rows.span(first, first + count)
        return Rows(ids)

    @staticmethod
    def checked(ids: np.ndarray) -> "Rows":
        """For indices that came from a peer."""
        if len(ids) > MAX_ENVS:
            raise ProtocolError(f"a message may name {MAX_ENVS:,} envs")
        rows = Rows.of(ids)
        if rows.at is rows.ids:
            ordered = np.sort(ids)
            Rows.span(int(ordered[0]), rows.end)
            if any_of(ordered[1:] == ordered[:-1]):
                raise ProtocolError("an env index appears twice in one message")
        return rows


NO_ROWS = Rows.span(0, 0)


def any_of(mask: np.ndarray) -> bool:
    """`mask.any()` for a bool array, in a twentieth of the time when it is small."""
    return 1 in mask.tobytes()


def all_of(mask: np.ndarray) -> bool:
    return 0 not in mask.tobytes()


def grown(table: np.ndarray, slots: int) -> np.ndarray:
    """A per-slot table with zeros added, if it has fewer than `slots` rows."""
    if len(table) >= slots:
        return table
    larger = np.zeros((slots, *table.shape[1:]), table.dtype)
    larger[: len(table)] = table
    return larger

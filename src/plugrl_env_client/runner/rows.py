"""Finished episodes, and the rows of `episodes.jsonl` that they become."""

import array
import collections
import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from plugrl_protocol.common.json_files import json_encoder, recover_rows
from plugrl_protocol.errors import PlugRLError

KEYS = ("episode", "return", "length", "terminated", "success", "process", "env")
TASK, RECORDING, NORMALIZED = "task", "recording", "normalized_score"
_VERDICTS = np.array([False, True, None])


@dataclass(slots=True)
class Ended:
    ids: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    success: np.ndarray
    """1, 0 or NaN."""
    slots: np.ndarray
    more: dict[str, np.ndarray]

    def columns(self) -> tuple[np.ndarray, ...]:
        return self.ids, self.returns, self.lengths, self.terminated, self.success, self.slots

    def take(self, rows: np.ndarray) -> "Ended":
        more = {key: column[rows] for key, column in self.more.items()}
        fields: list[Any] = [*(column[rows] for column in self.columns()), more]
        return Ended(*fields)


class Outcomes(NamedTuple):
    """What statistics need of episodes."""

    ids: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    success: np.ndarray
    tasks: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes._make(None if column is None else column[rows] for column in self)


class Block(NamedTuple):
    lines: bytes
    outcomes: Outcomes

    @staticmethod
    def join(blocks: "Sequence[Block]") -> "Block":
        parts = [block.outcomes for block in blocks]
        columns: list[Any] = [
            *map(np.concatenate, zip(*(part[:4] for part in parts), strict=True)),
            None,
        ]
        if any(part.tasks is not None for part in parts):
            tasks = [np.full(len(x.ids), None) if x.tasks is None else x.tasks for x in parts]
            columns[-1] = np.concatenate(tasks)
        return Block(b"".join(block.lines for block in blocks), Outcomes(*columns))


def normalized(returns: Any, references: tuple[float, float]) -> Any:
    """Returns as scores from 0, at the first of `references`, to 100."""
    low, high = references
    return 100 * (np.asarray(returns) - low) / (high - low)


def verdicts(success: np.ndarray) -> np.ndarray:
    return _VERDICTS[np.fmin(success, 2).astype(np.intp)]


def encode(batches: Sequence[Ended], process_id: int) -> Block:
    """The batches must have the same keys."""
    keys = tuple(batches[0].more)
    parts = ((*batch.columns(), *batch.more.values()) for batch in batches)
    ids, returns, lengths, terminated, success, *rest = map(
        np.concatenate, zip(*parts, strict=True)
    )
    values = [column.tolist() for column in (ids, returns, lengths, terminated, verdicts(success))]
    others = [column.tolist() for column in rest]
    rows = map(_row_type(keys), *values, itertools.repeat(process_id), *others)
    tasks = rest[1 + keys.index(TASK)] if TASK in keys else None
    return Block(json_encoder.encode_lines(rows), Outcomes(ids, returns, lengths, success, tasks))


@functools.lru_cache(maxsize=64)
def _row_type(more_keys: tuple[str, ...]) -> Any:
    # Structs encode several times faster than dicts. The names need not be identifiers.
    names = {f"field{index}": key for index, key in enumerate(KEYS + more_keys)}
    return msgspec.defstruct("Row", list(names), rename=names, gc=False)


def read_outcomes(file: Path) -> dict[int, Outcomes]:
    """The episodes that a run has recorded, by process."""
    found: dict[int, Any] = collections.defaultdict(
        lambda: (array.array("q"), array.array("d"), [])
    )
    try:
        for row in recover_rows(file):
            ids, values, tasks = found[row["process"]]
            ids.append(row["episode"])
            values.extend(
                (row["return"], row["length"], np.nan if row["success"] is None else row["success"])
            )
            tasks.append(None if row.get(TASK) is None else sys.intern(str(row[TASK])))
    except (KeyError, TypeError) as error:
        raise PlugRLError(f"{file} has a damaged row: {error!r}") from error
    return {
        process: Outcomes._make(
            [np.array(ids), *np.array(values).reshape(-1, 3).T, np.array(tasks, object)]
        )
        for process, (ids, values, tasks) in found.items()
    }

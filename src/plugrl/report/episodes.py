"""A run's `episodes.jsonl` as columns, and its scores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from plugrl_env_client.runner.rows import Outcomes
from plugrl_env_client.runner.scores import Scores
from plugrl_protocol.common.json_files import read_blocks


class Row(msgspec.Struct, gc=False):
    episode: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    total: float | None = msgspec.field(name="return")
    length: float | None = None
    success: bool | None = None
    # An env's `info` may have scalars of these names.
    task: Any = None
    recording: Any = None


@dataclass
class Episodes:
    """Those with a return."""

    ids: np.ndarray
    returns: np.ndarray
    success: np.ndarray
    """1, 0 or NaN."""
    scores: dict[str, Any]
    """What `summary.json` would say of them now."""
    recorded: list[Row]
    rows: int
    """All of the file's."""


def read_episodes(path: Path, rows_interact: bool) -> Episodes:
    scores, parts, recorded, count = Scores(rows_interact), [_outcomes([])], [], 0
    for block in read_blocks(path, Row):
        count += len(block)
        recorded += [row for row in block if isinstance(row.recording, str)]
        scores.add(outcomes := _outcomes([row for row in block if row.total is not None]))
        parts.append(outcomes._replace(lengths=np.zeros(0), tasks=None))
    return Episodes(
        ids=np.concatenate([part.ids for part in parts]),
        returns=np.concatenate([part.returns for part in parts]),
        success=np.concatenate([part.success for part in parts]),
        scores=scores.summary(),
        recorded=recorded,
        rows=count,
    )


def _outcomes(rows: list[Row]) -> Outcomes:
    return Outcomes(
        np.array([row.episode for row in rows], np.int64),
        np.array([row.total for row in rows], float),
        np.array([row.length for row in rows], float),
        np.array([row.success for row in rows], float),
        np.fromiter([row.task for row in rows], object),
    )

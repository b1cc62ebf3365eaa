"""The flock's rules, as compiled loops.

A flock is `[4, n]`: x, y, and the two parts of a unit heading. The torus is cut into a grid of
cells, each at least `SIGHT` wide. For every row of cells, a strip lists the boids of that row and
of the rows on either side, by column, with copies that continue it across the torus's edges. So
all that a boid might see is one run of a strip, and a loop over that run has no branches.
"""

from typing import Any

import numba
import numpy as np
from numba import uint64

SIGHT = 10.0
TOO_CLOSE = 2.0
MAX_TURN = 0.2
COMPANY = 6
"""The number of neighbours that earns the whole bonus."""

# Nothing here allocates, so reference counts (`_nrt`) would only cost time. `reassoc` lets sums
# use vector instructions, and none of these flags changes anything about NaN. Indices are unsigned
# where Numba's check for negative ones would hold a loop back.
_compiled: Any = numba.njit(
    cache=True, error_model="numpy", _nrt=False, fastmath={"contract", "reassoc", "nsz", "arcp"}
)


def empty_grid(count: int, side: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The working space of `sense`: each cell's first entry, each boid's cell, and the entries."""
    across = int(side / SIGHT)
    # A boid is in three strips, and at worst is also copied beyond both ends of each.
    entries = np.zeros((4, 9 * count))
    return np.zeros(across * (across + 2) + 1, np.int64), np.zeros(count, np.int64), entries


@_compiled
def step(
    flock: np.ndarray,
    side: float,
    actions: np.ndarray,
    starts: np.ndarray,
    cells: np.ndarray,
    entries: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
) -> bool:
    """Turn, move and `sense`. Returns False, having changed nothing, if an action is NaN."""
    bad = 0
    for i in range(len(actions)):
        bad += np.isnan(actions[i, 0])
    if bad:
        return False
    for i in range(len(actions)):
        sin = _small_sine(MAX_TURN * min(max(actions[i, 0], -1.0), 1.0))
        u, v = _rotated(flock[2, i], flock[3, i], np.sqrt(1 - sin * sin), sin)
        x, y = flock[0, i] + u, flock[1, i] + v
        flock[0, i], flock[1, i] = x - side * np.floor(x / side), y - side * np.floor(y / side)
        flock[2, i], flock[3, i] = u, v
    sense(flock, side, starts, cells, entries, observations, rewards)
    return True


@_compiled
def sense(
    flock: np.ndarray,
    side: float,
    starts: np.ndarray,
    cells: np.ndarray,
    entries: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
) -> None:
    """Write every boid's observation and reward."""
    _fill_strips(flock, side, starts, cells, entries)
    for i in range(len(cells)):
        x, y, u, v = flock[0, i], flock[1, i], flock[2, i], flock[3, i]
        # The boid is in its own run, so the sums start without it.
        count, crowding, heading_x, heading_y = -1.0, -1.0, -u, -v
        near_x = near_y = close_x = close_y = 0.0
        for j in range(uint64(starts[uint64(cells[i] - 1)]), uint64(starts[uint64(cells[i] + 2)])):
            dx, dy = entries[0, j] - x, entries[1, j] - y
            square = dx * dx + dy * dy
            is_near = square < SIGHT**2
            if side < 2 * SIGHT:  # Several copies of a boid can be in sight. The nearest counts.
                is_near &= max(abs(dx), abs(dy)) < side / 2
            near = 1.0 if is_near else 0.0
            close = 1.0 if square < TOO_CLOSE**2 else 0.0
            count += near
            near_x += near * dx
            near_y += near * dy
            heading_x += near * entries[2, j]
            heading_y += near * entries[3, j]
            crowding += close
            close_x += close * dx
            close_y += close * dy
        share = 1 / max(count, 1.0)
        cohesion = _rotated(near_x * share / SIGHT, near_y * share / SIGHT, u, -v)
        alignment = _rotated(heading_x * share, heading_y * share, u, -v)
        separation = _rotated(-close_x / TOO_CLOSE, -close_y / TOO_CLOSE, u, -v)
        observations[i, 0], observations[i, 1] = cohesion
        observations[i, 2], observations[i, 3] = alignment
        observations[i, 4], observations[i, 5] = separation
        observations[i, 6] = count / COMPANY
        rewards[i] = alignment[0] + 0.5 * min(count / COMPANY, 1.0) - min(crowding, 1.0)


@_compiled
def _fill_strips(
    flock: np.ndarray, side: float, starts: np.ndarray, cells: np.ndarray, entries: np.ndarray
) -> None:
    """A counting sort: count each cell's entries, add the counts up, and fill cells backwards."""
    starts[:] = 0
    _enter(flock, side, starts, cells, entries, False)
    total = 0
    for cell in range(len(starts)):
        total += starts[cell]
        starts[cell] = total
    _enter(flock, side, starts, cells, entries, True)


@numba.njit(inline="always")
def _enter(
    flock: np.ndarray,
    side: float,
    starts: np.ndarray,
    cells: np.ndarray,
    entries: np.ndarray,
    fills: bool,
) -> None:
    """Count, or else fill, every entry that each boid has."""
    across = int(side / SIGHT)
    last, scale = across - 1, across / side
    for i in range(len(cells)):
        x, y, u, v = flock[0, i], flock[1, i], flock[2, i], flock[3, i]
        # Rounding can leave a boid on the far edge.
        column, row = min(int(x * scale), last), min(int(y * scale), last)
        cells[i] = row * (across + 2) + column + 1
        for offset in range(-1, 2):
            laps = (row + offset > last) - (row + offset < 0)
            cell = cells[i] + (offset - laps * across) * (across + 2)
            _put(starts, entries, fills, cell, x, y - laps * side, u, v)
            if column == 0:
                _put(starts, entries, fills, cell + across, x + side, y - laps * side, u, v)
            if column == last:
                _put(starts, entries, fills, cell - across, x - side, y - laps * side, u, v)


@_compiled
def _put(
    starts: np.ndarray,
    entries: np.ndarray,
    fills: bool,
    cell: int,
    x: float,
    y: float,
    u: float,
    v: float,
) -> None:
    starts[uint64(cell)] += -1 if fills else 1
    if fills:
        j = uint64(starts[uint64(cell)])
        entries[0, j], entries[1, j], entries[2, j], entries[3, j] = x, y, u, v


@_compiled
def _rotated(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    return cos * x - sin * y, sin * x + cos * y


@_compiled
def _small_sine(angle: float) -> float:
    """Taylor's series, which is exact to rounding up to `MAX_TURN`, and runs on vectors."""
    factor = 1.0
    for power in range(11, 1, -2):
        factor = 1 - factor * angle * angle / (power * (power - 1))
    return angle * factor

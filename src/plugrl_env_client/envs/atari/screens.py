"""Pools, shrinks and stacks grey screens, to the same bytes as Gymnasium does with OpenCV."""

import numba
import numpy as np

from plugrl_env_client.envs.base_env import ImageArray, IndexArray

SIZE = 84
DEPTH = 4


class Screens:
    """The last `DEPTH` frames of each row."""

    def __init__(self, num_envs: int, height: int, width: int) -> None:
        self.pairs = np.zeros((num_envs, 2, height, width), np.uint8)
        """Where each row's game leaves the two screens that make its next frame."""
        self._pooled = np.zeros((num_envs, height, width), np.uint8)
        self._stacks = np.zeros((DEPTH, num_envs, SIZE, SIZE), np.uint8)
        self._taps = *_area_taps(height), *_area_taps(width)

    def push(self, rows: IndexArray) -> None:
        _push(rows, self.pairs, self._pooled, self._stacks, *self._taps)

    def restart(self, rows: IndexArray) -> None:
        """Fill the whole stack with the next frame."""
        self.push(rows)
        self._stacks[:-1, rows] = self._stacks[-1, rows]

    def images(self, rows: IndexArray) -> dict[str, ImageArray]:
        stacks = self._stacks.take(rows, 1)[..., None]
        return {str(index): frames for index, frames in enumerate(stacks)}


def _area_taps(length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `SIZE` pixels, the pixels of `length` that it covers, and the share of each."""
    # In these units, a large pixel is `length` wide and a small one `SIZE`.
    starts = np.arange(SIZE)[:, None] * length
    count = ((starts % SIZE + length - 1) // SIZE).max() + 1
    sources = starts // SIZE + np.arange(count)
    overlaps = np.minimum(starts + length, (sources + 1) * SIZE) - np.maximum(
        starts, sources * SIZE
    )
    shares = overlaps.clip(0) / length
    return sources.clip(0, length - 1).astype(np.uint32), shares.astype(np.float32)


@numba.njit(cache=True)
def _push(
    rows: IndexArray,
    pairs: np.ndarray,
    pooled: np.ndarray,
    stacks: np.ndarray,
    lines: np.ndarray,
    line_shares: np.ndarray,
    columns: np.ndarray,
    column_shares: np.ndarray,
) -> None:
    """Most lines of a screen stay as they were, so only those that changed are shrunk again."""
    height, width = pooled.shape[1:]
    changed = np.empty(height, np.uint8)
    narrow, total = np.empty(SIZE, np.float32), np.empty(SIZE, np.float32)
    for row in rows:
        first, second, screen = pairs[row, 0], pairs[row, 1], pooled[row]
        for y in range(height):
            difference = np.uint8(0)
            for x in range(width):
                brightest = max(first[y, x], second[y, x])
                difference = np.uint8(difference | (brightest ^ screen[y, x]))
                screen[y, x] = brightest
            changed[y] = difference

        for index in range(DEPTH - 1):
            older, newer = stacks[index, row].ravel(), stacks[index + 1, row].ravel()
            for x in range(SIZE * SIZE):
                older[x] = newer[x]

        frame, narrowed = stacks[DEPTH - 1, row], -1
        for y in range(SIZE):
            if not changed[lines[y, 0] : lines[y, -1] + 1].any():
                continue
            # Across and then down, in float32, since the order of the sums decides the rounding.
            total[:] = 0
            for tap in range(lines.shape[1]):
                if narrowed != lines[y, tap]:
                    narrowed = lines[y, tap]
                    _narrow(screen[narrowed], columns, column_shares, narrow)
                for x in range(SIZE):
                    total[x] += line_shares[y, tap] * narrow[x]
            for x in range(SIZE):
                frame[y, x] = np.rint(total[x])


@numba.njit(inline="always")
def _narrow(line: np.ndarray, columns: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    # A screen is always 160 wide, so a pixel covers parts of three columns at most.
    for x in range(SIZE):
        out[x] = (
            np.float32(line[columns[x, 0]]) * shares[x, 0]
            + np.float32(line[columns[x, 1]]) * shares[x, 1]
            + np.float32(line[columns[x, 2]]) * shares[x, 2]
        )

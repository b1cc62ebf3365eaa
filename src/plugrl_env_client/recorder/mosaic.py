"""All of a worker's envs in one picture for each image key."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from plugrl_env_client.recorder.files import viewable
from plugrl_env_client.runner.painter import Frames

_LONGEST_SIDE = 1920


class Mosaic:
    """Slot i is tile i, by rows. A tile keeps its last frame while its env waits.

    Groups of envs step in turn, so a picture is complete only when a tile is about to change again.
    """

    def __init__(self, slots: int, show: Callable[[Frames], None]) -> None:
        self._show, self._changed = show, set[int]()
        self._columns = math.ceil(math.sqrt(slots))
        self._rows = math.ceil(slots / self._columns)
        self._pictures: dict[str, tuple[Image.Image, tuple[int, int]]] = {}

    def update(self, slot: int, frames: Frames) -> None:
        if slot in self._changed:
            self.flush()
        self._changed.add(slot)
        for key, frame in frames.items():
            tile = Image.fromarray(viewable(frame))
            if key not in self._pictures:
                scale = min(
                    1, _LONGEST_SIDE / max(tile.width * self._columns, tile.height * self._rows)
                )
                width, height = (max(1, int(side * scale)) for side in tile.size)
                whole = Image.new("RGB", (width * self._columns, height * self._rows))
                self._pictures[key] = whole, (width, height)
            whole, (width, height) = self._pictures[key]
            row, column = divmod(slot, self._columns)
            whole.paste(
                tile.resize((width, height), Image.Resampling.BOX), (column * width, row * height)
            )

    def flush(self) -> None:
        self._changed.clear()
        self._show({key: np.asarray(whole) for key, (whole, _) in self._pictures.items()})

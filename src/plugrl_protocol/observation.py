"""A batch of observations, as envs return it and as it travels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Text = str | Sequence[str] | np.ndarray | None


@dataclass(slots=True)
class Observation:
    """Batch-first arrays: `images` uint8 `[n, h, w, c]` and `states` `[n, d]`.

    `text` is None, one string for all rows, or n strings.
    """

    images: dict[str, np.ndarray]
    states: dict[str, np.ndarray]
    text: Text = None

    def take(self, rows: np.ndarray) -> "Observation":
        """Copy the given rows, so that the env is free to reuse its buffers."""
        text = self.text
        return Observation(
            {key: value.take(rows, 0) for key, value in self.images.items()},
            {key: value.take(rows, 0) for key, value in self.states.items()},
            text if text is None or isinstance(text, str) else np.asarray(text, str)[rows],
        )

    def texts(self, count: int) -> np.ndarray:
        """The text as one string per row."""
        if self.text is None or isinstance(self.text, str):
            return np.full(count, self.text or "")
        return np.asarray(self.text, str)

    @staticmethod
    def join(parts: Sequence["Observation"], counts: Sequence[int]) -> "Observation":
        """Concatenate batches of `counts` rows, under the keys that all of them have."""
        text = parts[0].text
        if not all(isinstance(part.text, str | None) and part.text == text for part in parts):
            text = np.concatenate([part.texts(n) for part, n in zip(parts, counts, strict=True)])
        images, states = [part.images for part in parts], [part.states for part in parts]
        return Observation(join_arrays(images), join_arrays(states), text)


def join_arrays(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    keys = [key for key in parts[0] if all(key in part for part in parts)]
    return {key: np.concatenate([part[key] for part in parts]) for key in keys}

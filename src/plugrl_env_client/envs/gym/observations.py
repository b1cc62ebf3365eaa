"""Maps a Gymnasium env's observations to images, states and text."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from plugrl_env_client.envs.base_env import Observation
from plugrl_env_client.envs.gym.layout import Path, leaves
from plugrl_env_client.utils.spaces import ARRAY_SPACES
from plugrl_protocol.errors import PlugRLError

RENDERED = "env"
"""The key of the rendered image."""

_SMALLEST_SIDE = 8  # Smaller grids of bytes, such as MiniGrid's view, hold codes and not light.
_MOST_CHOICES = 4096  # Beyond this, a discrete value is a count or an id.

_Convert = Callable[[np.ndarray], np.ndarray]


class _Part:
    """One array within an observation."""

    def __init__(self, path: Path, space: Space[Any], dtype: type, convert: _Convert) -> None:
        self._path, self._shape, self._dtype, self._convert = path, space.shape, dtype, convert

    def read(self, observations: Sequence[Any]) -> np.ndarray:
        batch: np.ndarray = np.array([_at(one, self._path) for one in observations], self._dtype)
        return self._convert(batch.reshape(len(observations), *self._shape or ()))


class ObservationMap:
    def __init__(self, space: Space[Any], name: str) -> None:
        self._name = name
        self.images: dict[str, _Part] = {}
        self._states: dict[str, _Part] = {}
        self._texts: list[Path] = []
        for path, leaf in leaves(space):
            self._add(path, leaf)

    def __call__(self, observations: Sequence[Any]) -> Observation:
        """Batch the observations of some rows into new arrays."""
        try:
            images = {key: part.read(observations) for key, part in self.images.items()}
            states = {key: part.read(observations) for key, part in self._states.items()}
            if not self._texts:
                return Observation(images, states, self._name)
            texts = ["\n".join(_at(one, path) for path in self._texts) for one in observations]
            return Observation(images, states, texts)
        except (LookupError, TypeError, ValueError) as error:
            raise PlugRLError(
                f"{self._name} gave an observation that does not fit its observation_space: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _add(self, path: Path, space: Space[Any]) -> None:
        key = ".".join(map(str, path)) or "obs"
        if space.dtype is not None and space.dtype.kind == "U":
            self._texts.append(path)
        elif (to_image := _image_layout(space)) is not None:
            key = f"obs.{key}" if key == RENDERED else key
            self._put(self.images, key, _Part(path, space, np.uint8, to_image))
        elif (frame := _stacked_frame(space)) is not None:
            for index in range(space.shape[0] if space.shape else 0):
                self._add((*path, index), frame)
        elif (one_hot := _one_hot(space)) is not None:
            self._put(self._states, key, _Part(path, space, np.int64, one_hot))
        elif isinstance(space, ARRAY_SPACES):
            self._put(self._states, key, _Part(path, space, np.float32, _flat))
        else:
            raise PlugRLError(
                f"{self._name}: observation {key!r} is a {type(space).__name__} space, which is "
                "neither text nor an array of one shape; wrap the env to make it a Box"
            )

    def _put(self, parts: dict[str, _Part], key: str, part: _Part) -> None:
        if parts.setdefault(key, part) is not part:
            raise PlugRLError(f"{self._name}: two parts of the observation are both named {key!r}")


def _at(observation: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, observation)


def _flat(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(len(batch), np.prod(batch.shape[1:], dtype=int))


def _has_pixels(space: spaces.Box) -> bool:
    return bool(space.dtype == np.uint8 and (space.high == 255).all())


def _image_layout(space: Space[Any]) -> _Convert | None:
    """What puts a batch from `space` in the order `[n, h, w, c]`, if it holds images."""
    if not (isinstance(space, spaces.Box) and _has_pixels(space)):
        return None
    shape = space.shape
    if len(shape) not in (2, 3):
        return None
    channels_first = len(shape) == 3 and shape[0] < shape[2]
    if min(shape[1:] if channels_first else shape[:2]) < _SMALLEST_SIDE:
        return None
    if channels_first:
        return lambda batch: np.ascontiguousarray(batch.transpose(0, 2, 3, 1))
    return lambda batch: batch if batch.ndim == 4 else batch[..., None]


def _stacked_frame(space: Space[Any]) -> spaces.Box | None:
    """The space of one frame, if `space` holds a stack of colour images."""
    if isinstance(space, spaces.Box) and len(space.shape) == 4 and _has_pixels(space):
        frame = spaces.Box(0, 255, space.shape[1:], np.uint8)
        return frame if _image_layout(frame) else None
    return None


def _one_hot(space: Space[Any]) -> _Convert | None:
    """What encodes a batch from `space`, if its values are choices: each gets its own column."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    if sizes.max() > _MOST_CHOICES:
        return None
    starts, offsets, width = np.ravel(space.start), sizes.cumsum() - sizes, sizes.sum()

    def encode(batch: np.ndarray) -> np.ndarray:
        choices = _flat(batch) - starts.astype(np.int64)
        if (outside := (choices < 0) | (choices >= sizes)).any():
            raise ValueError(f"{_flat(batch)[outside][0]} is outside {space}")
        encoded = np.zeros((len(batch), width), np.float32)
        encoded[np.arange(len(batch))[:, None], choices + offsets] = 1
        return encoded

    return encode

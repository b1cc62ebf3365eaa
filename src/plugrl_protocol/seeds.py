"""Counter-based randomness: whole arrays of seeds and noise, with no generator per episode.

The functions on keys use operators alone, so they run on NumPy arrays and under `jax.jit`.
"""

from typing import Any

import numpy as np

_GOLDEN = np.uint32(0x9E3779B9)
_FIRST, _SECOND = np.uint32(0x21F0AAAD), np.uint32(0x735A2D97)
KEY_STRIDE = np.uint32(0x2C1B3C6D)
"""What an episode's noise key grows by with each chunk."""


def mix(x: Any) -> Any:
    """Scramble uint32 values one to one (the constants are from Wellons's hash prospector)."""
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


class EpisodeSeeds:
    """Maps episode ids to seeds below 2**32, which every seeding API accepts.

    Under one base seed, ids below 2**32 never share a seed.
    """

    def __init__(self, base_seed: int) -> None:
        self._inner, self._outer = np.random.SeedSequence(base_seed).generate_state(2)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return mix(mix(ids.astype(np.uint32) + self._inner) ^ self._outer).astype(np.int64)


def noise_keys(seeds: np.ndarray, step_ids: np.ndarray) -> np.ndarray:
    """The uint32 key of the policy's noise, for each episode seed and count of finished chunks."""
    return seeds.astype(np.uint32) + step_ids.astype(np.uint32) * KEY_STRIDE


def uniform(keys: Any, count: int) -> Any:
    """float32 `[n, count]` strictly between 0 and 1, each row a function of its uint32 key."""
    bits = mix(mix(keys)[:, None] + np.arange(1, count + 1, dtype=np.uint32) * _GOLDEN)
    return ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)


def start_noise(seeds: np.ndarray, count: int) -> np.ndarray:
    """float64 `[n, count]` uniform numbers for an env's start, unrelated to the policy's noise."""
    return uniform(~np.asarray(seeds).astype(np.uint32), count).astype(np.float64)

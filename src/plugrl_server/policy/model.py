"""A network policy with its current weights, acting on NumPy batches of any size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from plugrl_protocol.rows import grown
from plugrl_server.policy.base import Actor, Arrays
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.network import Network, Weights
from plugrl_server.sharding import everywhere, on_first

_TILE_ROWS = 512
"""A CPU takes a large batch in parts whose activations stay in its cache."""


class Model(Actor):
    def __init__(
        self, policy: Network, weights: Weights, deterministic: bool, takes_notes: bool
    ) -> None:
        self.policy, self.inputs, self.horizon = policy, policy.spec.inputs, policy.spec.horizon
        self.row_bytes = self.inputs.row_bytes(self.horizon, policy.spec.action_space)
        self.weights = weights
        layout = jax.tree.structure(self._for_acting(weights))

        on_cpu = jax.default_backend() == "cpu"

        # A flat tuple is the cheapest tree to dispatch on, which shows in small batches.
        def act(leaves: tuple[jax.Array, ...], inputs: Tensors, keys: jax.Array) -> object:
            def tile(rows: tuple[Tensors, jax.Array]) -> tuple[jax.Array, Tensors | None]:
                chunk, notes = policy.act(jax.tree.unflatten(layout, leaves), *rows, deterministic)
                return chunk, notes if takes_notes else None

            if on_cpu and len(keys) > _TILE_ROWS:
                tiles = jax.tree.map(
                    lambda x: x.reshape(-1, _TILE_ROWS, *x.shape[1:]), (inputs, keys)
                )
                chunk, notes = jax.tree.map(
                    lambda x: x.reshape(-1, *x.shape[2:]), jax.lax.map(tile, tiles)
                )
            else:
                chunk, notes = tile((inputs, keys))
            return chunk.swapaxes(0, 1), notes

        self._act = jax.jit(act)

    @property
    def weights(self) -> Weights:
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        self._weights: Weights = everywhere(weights)
        self._leaves = on_first(tuple(jax.tree.leaves(self._for_acting(self._weights))))

    @staticmethod
    def _for_acting(weights: Weights) -> Weights:
        params = {name: x for name, x in weights.params.items() if not name.startswith("critic.")}
        return Weights(params, weights.moments._replace(samples=None))

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        return padded(self._act, self._leaves, inputs, keys)


def padded(
    act: Callable[..., Any], leaves: Any, inputs: Arrays, keys: np.ndarray, least: int = 1
) -> tuple[np.ndarray, Arrays]:
    """Each size compiles once, so batches are padded to a power of two times `least`.

    Large ones, whose time goes by their rows, stop sooner at a whole number of tiles.
    """
    count = len(keys)
    if (size := least << ((count - 1) // least).bit_length()) > _TILE_ROWS:
        size = count + -count % max(size // 8, _TILE_ROWS)
    if size != count:
        inputs, keys = {name: grown(x, size) for name, x in inputs.items()}, grown(keys, size)
    chunk, notes = act(leaves, inputs, keys)
    chunk = np.asarray(chunk)
    notes = {name: np.asarray(x)[:count] for name, x in notes.items()} if notes else {}
    return chunk if size == count else chunk[:, :count], notes

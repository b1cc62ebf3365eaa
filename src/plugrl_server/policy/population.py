"""Many sets of an actor's weights, acting in one call: each row with those of its own member."""

import functools
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from plugrl_server.algorithm.generation import JOB
from plugrl_server.policy.base import STATE, TICKET, Actor, Arrays
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.model import Model, padded
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.network import Weights
from plugrl_server.sharding import by_shares, everywhere, jit_on_all

_SMALL_MEMBER = 1024


class Population(Actor):
    """A member is a flat vector of the actor's layers."""

    knows_tickets = True

    def __init__(self, model: Model, repeats: int, notes_actions: bool) -> None:
        """Each member plays `repeats` tickets in a row."""
        self.inputs, self.horizon, self.row_bytes = model.inputs, model.horizon, model.row_bytes
        self._first = 0
        self._acting: tuple[jax.Array, ...] = ()
        params = model.weights.params
        self.unflatten: Any = jax.jit(ravel_pytree(_layers(params))[1])
        fixed = {name: np.asarray(x) for name, x in params.items() if name == "actor.log_std"}
        # Rounding depends on the rows that XLA takes at once, so a CPU always loops over tiles.
        rows_at_once = 32 if len(self.flatten(params)) <= _SMALL_MEMBER else 8
        tile = rows_at_once if jax.default_backend() == "cpu" else None
        self._least = 2 * rows_at_once * jax.local_device_count()

        def share(acting: Any, rows: tuple[jax.Array, ...]) -> Any:
            members, moments = acting[0], Moments(acting[1], acting[2], None)

            def row(given: tuple[jax.Array, ...]) -> Any:
                member, state, key = given
                weights = Weights(fixed | self.unflatten(members[member]), moments)
                return model.policy.act(weights, {STATE: state[None]}, key[None], True)

            return jax.lax.map(row, rows, batch_size=tile or len(rows[0]))

        def act(acting: Any, inputs: Tensors, keys: jax.Array) -> tuple[jax.Array, Tensors]:
            rows = inputs[JOB] // repeats, inputs[STATE], keys
            chunk, notes = by_shares(functools.partial(share, acting), rows)
            noted = {"action": notes["action"][:, 0]} if notes_actions else {}
            return chunk[:, 0].swapaxes(0, 1), noted

        self._act = jit_on_all(act)

    @staticmethod
    def flatten(params: Tensors) -> np.ndarray:
        return np.concatenate([np.asarray(x).ravel() for x in jax.tree.leaves(_layers(params))])

    def load(self, members: np.ndarray, moments: Moments, first_ticket: int) -> None:
        self._first = first_ticket
        self._acting = everywhere((members.astype(np.float32), moments.mean, moments.variance))

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        # Unsigned, which spares XLA the handling of negative indices.
        job = np.subtract(inputs[TICKET], self._first, dtype=np.uint32, casting="unsafe")
        rows = {STATE: inputs[STATE], JOB: job}
        chunk, notes = padded(self._act, self._acting, rows, keys, self._least)
        return chunk, notes | {JOB: job}


def _layers(params: Tensors) -> Tensors:
    return {k: x for k, x in params.items() if k.startswith("actor.") and k != "actor.log_std"}

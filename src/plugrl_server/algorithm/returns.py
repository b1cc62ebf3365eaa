"""Discounted sums over a flat batch in which the rows of many env slots are interleaved."""

import jax
import jax.numpy as jnp
import numpy as np

NO_ROW = -1


def link_rows(slot: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the row before it and the row after it in the same episode, or `NO_ROW`."""
    order = np.argsort(slot, kind="stable")
    joined = (slot[order[1:]] == slot[order[:-1]]) & ~ended[order[:-1]]
    earlier, later = order[:-1][joined], order[1:][joined]
    before, after = np.full((2, len(slot)), NO_ROW, np.int32)
    before[later], after[earlier] = earlier, later
    return before, after


def chain_sum(values: jax.Array, link: jax.Array, discount: float) -> jax.Array:
    """Solve `out[i] = values[i] + discount * out[link[i]]`, all `[n]`.

    Each pass doubles the stretch of the chain that a row has summed, so a chain of length T takes
    log2(T) passes over whole arrays rather than T steps.
    """

    def double(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        total, link, factor = state
        goes_on = link != NO_ROW
        total = total + jnp.where(goes_on, factor * total[link], 0)
        return total, jnp.where(goes_on, link[link], NO_ROW), factor * factor

    start: tuple[jax.Array, ...] = values, link, jnp.float32(discount)
    return jax.lax.while_loop(lambda state: (state[1] != NO_ROW).any(), double, start)[0]


def advantages(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    after: jax.Array,
    gamma: float,
    gae_lambda: float,
) -> jax.Array:
    """Generalised advantage estimation, all `[n]`.

        delta = reward + gamma (1 - terminated) next_value - value
        A     = delta + gamma lambda A[after]

    `next_value` is of the true next observation. So a time limit, a lost connection and the edge
    of the batch all bootstrap from it, and only a termination does not.
    """
    delta = reward + gamma * jnp.where(terminated, 0, next_value) - value
    return chain_sum(delta, after, gamma * gae_lambda)

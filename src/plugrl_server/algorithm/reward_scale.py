"""Scales rewards by the running deviation of the discounted return."""

import jax
import jax.numpy as jnp
import numpy as np

from plugrl_server.algorithm.returns import NO_ROW, chain_sum
from plugrl_server.policy.moments import Moments

_MAX_SCALED = 10.0


class RewardScale:
    """Follows each slot's discounted return from one batch into the next."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._slots, self._returns = np.array([NO_ROW]), np.zeros(1, np.float32)

    def __call__(
        self,
        moments: Moments,
        reward: np.ndarray,
        slot: np.ndarray,
        ended: np.ndarray,
        before: np.ndarray,
    ) -> tuple[Moments, jax.Array]:
        """The moments of the return with this batch included, and its rewards scaled by them."""
        slots, first = np.unique(slot, return_index=True)
        last = len(slot) - 1 - np.unique(slot[::-1], return_index=True)[1]
        place = np.searchsorted(self._slots, slots).clip(max=len(self._slots) - 1)
        carried = np.zeros_like(reward)
        carried[first] = np.where(self._slots[place] == slots, self._returns[place], 0)
        moments, scaled, returns = _scale(moments, reward, carried, before, self._gamma)
        returns = np.asarray(returns)[last]
        self._slots = slots
        self._returns = np.where(ended[last] | ~np.isfinite(returns), 0, returns)
        return moments, scaled


@jax.jit
def _scale(
    moments: Moments, reward: jax.Array, carried: jax.Array, before: jax.Array, gamma: float
) -> tuple[Moments, jax.Array, jax.Array]:
    returns = chain_sum(reward + gamma * carried, before, gamma)
    moments = moments.including(returns)
    return moments, jnp.clip(reward / moments.deviation(), -_MAX_SCALED, _MAX_SCALED), returns

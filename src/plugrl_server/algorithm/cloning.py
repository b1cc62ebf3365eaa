"""Behaviour cloning: Adam on the policy's own imitation loss, over recorded chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from plugrl_server.policy.base import STATE, Arrays
from plugrl_server.policy.network import Network, Weights
from plugrl_server.sharding import jit_on_all, mean_gradient

_ROWS_OF_METRICS = 100


@dataclass
class Demonstrations:
    """A row for each env step: what was seen, and the chunk of actions from there on."""

    inputs: Arrays
    actions: np.ndarray
    ran: np.ndarray
    """`[n, horizon]`, false beyond the episode's end."""


def chunks_of(actions: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """An episode's `actions` and `ran`."""
    steps = np.arange(len(actions))[:, None] + np.arange(horizon)
    return actions[steps.clip(max=len(actions) - 1)], steps < len(actions)


def clone(
    network: Network,
    weights: Weights,
    data: Demonstrations,
    steps: int,
    batch_size: int,
    rate: float,
    seed: int,
    must_stop: Callable[[], bool],
) -> Iterator[tuple[int, Weights, float]]:
    """Now and then, the gradient steps so far, the weights and the mean loss since last time.

    They also come at once when the caller `must_stop`.
    """
    states = {name: x for name, x in data.inputs.items() if name == STATE}
    params, moments = weights.params, network.observe(weights.moments, jax.device_put(states))
    adam = optax.flatten(optax.adam(optax.cosine_decay_schedule(rate, steps)))

    def loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        inputs, actions, weight, keys = batch
        features = network.encode(params, network.normalize(moments, inputs))
        losses = (weight * network.imitation_loss(params, features, actions, keys)).mean(1)
        return losses, losses

    @jit_on_all
    def descend(
        params: Any, optimizer: Any, inputs: Any, actions: Any, ran: Any, keys: Any
    ) -> tuple[Any, Any, jax.Array]:
        gradient, value = mean_gradient(loss, params, (inputs, actions, ran / ran.mean(), keys))
        change, optimizer = adam.update(gradient, optimizer)
        return optax.apply_updates(params, change), optimizer, value

    rng, optimizer, losses = np.random.default_rng(seed), adam.init(params), []
    for step in range(1, steps + 1):
        rows = rng.integers(len(data.ran), size=batch_size)
        inputs = {name: x[rows] for name, x in data.inputs.items()}
        keys = rng.integers(2**32, size=batch_size, dtype=np.uint32)
        batch = inputs, data.actions[rows], data.ran[rows], keys
        params, optimizer, value = descend(params, optimizer, *batch)
        losses.append(value)
        if step == steps or len(losses) >= steps / _ROWS_OF_METRICS or must_stop():
            yield step, Weights(params, moments), float(np.mean(losses))
            losses.clear()

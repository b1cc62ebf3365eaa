"""Proximal policy optimisation (Schulman et al., 2017). An update is one jitted call."""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.configs import PPOConfig
from plugrl_server.algorithm.returns import NO_ROW, advantages, chain_sum, link_rows
from plugrl_server.policy.actor_critic import ActorCritic, Weights
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.networks import Tensors

_log = logging.getLogger(__name__)
_MAX_SCALED_REWARD = 10.0
_LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


class State(NamedTuple):
    optimizer: Any
    returns: Moments
    """Of the discounted return, whose deviation scales the rewards."""


class Batch(NamedTuple):
    observation: Any
    next_observation: Any
    action: Any
    log_prob: Any
    """`[n, horizon]`, under the weights that acted."""
    steps: Any
    reward: Any
    terminated: Any
    before: Any
    after: Any
    return_so_far: Any
    """The discounted return that a row's episode brings from the last batch."""


class Samples(NamedTuple):
    features: Any
    action: jax.Array
    log_prob: jax.Array
    steps: jax.Array
    value: jax.Array
    advantage: jax.Array


class PPO:
    def __init__(self, config: PPOConfig, model: Model, seed: int) -> None:
        self._config, self._model, self._seed = config, model, seed
        optimizer = jax.jit(_optimizer(config).init)(model.weights.params)
        self.state = State(optimizer, Moments.empty(()))
        self._update = jax.jit(functools.partial(update, config, model.policy))
        self._open_slots, self._open_returns = np.array([-1]), np.zeros(1, np.float32)

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        config, ended = self._config, batch.terminated | batch.truncated
        before, after = link_rows(batch.slot, ended)
        inputs = Batch(
            batch.observation,
            batch.next_observation,
            batch.notes["action"],
            batch.notes["log_prob"],
            batch.steps,
            batch.reward,
            batch.terminated,
            before,
            after,
            self._returns_so_far(batch.slot),
        )
        rate = config.learning_rate * (1 - step / config.total_steps if config.anneal_lr else 1)
        weights, state, returns, metrics, is_finite = self._update(
            self._model.weights, self.state, inputs, self._minibatches(len(batch), step), rate
        )
        if not is_finite:
            _log.warning(
                "The update at step %d was not finite, so the weights stay as they were", step
            )
            return {}
        self._model.weights, self.state = weights, state
        if len(going := np.flatnonzero((after == NO_ROW) & ~ended)):
            going = going[np.argsort(batch.slot[going])]
            self._open_slots, self._open_returns = batch.slot[going], np.asarray(returns)[going]
        else:
            self._open_returns = np.zeros_like(self._open_returns)
        losses = {f"losses/{name}": float(value) for name, value in jax.device_get(metrics).items()}
        return losses | {"train/learning_rate": rate}

    def _returns_so_far(self, slot: np.ndarray) -> np.ndarray:
        """What the first row of each slot inherits from the last batch."""
        slots, first = np.unique(slot, return_index=True)
        place = np.searchsorted(self._open_slots, slots).clip(max=len(self._open_slots) - 1)
        carried = np.zeros(len(slot), np.float32)
        carried[first] = np.where(self._open_slots[place] == slots, self._open_returns[place], 0)
        return carried

    def _minibatches(self, count: int, step: int) -> np.ndarray:
        """Row numbers, `[epochs, gradient steps, rows]`. NumPy shuffles faster than XLA sorts."""
        rows = np.tile(np.arange(count, dtype=np.int32), (self._config.update_epochs, 1))
        rows = np.random.default_rng([self._seed, step]).permuted(rows, axis=1)
        parts = max(count // self._config.batch_size, 1)
        return rows[:, : count - count % parts].reshape(len(rows), parts, -1)


def _optimizer(config: PPOConfig) -> Any:
    # On one flat vector, so that a step is a few kernels rather than a few for each array.
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


def update(
    config: PPOConfig,
    policy: ActorCritic,
    weights: Weights,
    state: State,
    batch: Batch,
    minibatches: jax.Array,
    learning_rate: jax.Array,
) -> tuple[Weights, State, jax.Array, dict[str, jax.Array], jax.Array]:
    """Returns the new weights and state, the discounted returns, metrics, and if all is finite."""
    returns = chain_sum(
        batch.reward + config.gamma * batch.return_so_far, batch.before, config.gamma
    )
    return_moments, reward = state.returns.including(returns), batch.reward
    if config.normalize_rewards:
        reward = jnp.clip(
            reward / return_moments.deviation(), -_MAX_SCALED_REWARD, _MAX_SCALED_REWARD
        )

    # The observation statistics stay those that the policy acted under until the update is done.
    features = policy.normalize(weights.moments, batch.observation)
    value = policy.values(weights.params, features)
    next_features = policy.normalize(weights.moments, batch.next_observation)
    next_value = policy.values(weights.params, next_features)
    advantage = advantages(
        reward, value, next_value, batch.terminated, batch.after, config.gamma, config.gae_lambda
    )
    samples = Samples(features, batch.action, batch.log_prob, batch.steps, value, advantage)

    def gradient_step(carry: tuple[Tensors, Any], rows: jax.Array) -> tuple[Any, jax.Array]:
        params, optimizer = carry
        minibatch = jax.tree.map(lambda column: column[rows], samples)
        gradient, terms = jax.grad(loss, has_aux=True)(params, minibatch, config, policy)
        direction, optimizer = _optimizer(config).update(gradient, optimizer)
        params = jax.tree.map(lambda p, d: p - learning_rate * d, params, direction)
        return (params, optimizer), terms

    def epoch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        done, learning, _ = carry
        learning, terms = jax.lax.scan(gradient_step, learning, minibatches[done])
        return done + 1, learning, terms.mean(0)

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        done, _, terms = carry
        too_far = terms[_LOSSES.index("approx_kl")] > (config.target_kl or jnp.inf)
        return (done < len(minibatches)) & ~too_far

    start = 0, (weights.params, state.optimizer), jnp.zeros(len(_LOSSES))
    epochs, (params, optimizer), terms = jax.lax.while_loop(goes_on, epoch, start)

    metrics = dict(zip(_LOSSES, terms, strict=True))
    metrics |= {
        "explained_variance": 1 - advantage.var() / (advantage + value).var(),
        "epochs": epochs,
    }
    weights = Weights(params, policy.observe(weights.moments, batch.observation))
    state = State(optimizer, return_moments)
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((weights, state))]).all()
    return weights, state, returns, metrics, is_finite


def loss(
    params: Tensors, samples: Samples, config: PPOConfig, policy: ActorCritic
) -> tuple[jax.Array, jax.Array]:
    """The clipped objective, and the terms named in `_LOSSES`."""
    log_prob, entropy, value = policy.assess(params, samples.features, samples.action)
    # Actions that the env never ran had no effect on what followed.
    ran = jnp.arange(log_prob.shape[1]) < samples.steps[:, None]
    log_ratio = jnp.sum(log_prob - samples.log_prob, axis=1, where=ran)
    ratio, clip = jnp.exp(log_ratio), config.clip_coef

    advantage = samples.advantage
    if config.norm_adv and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    policy_loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage).mean()

    target = samples.value + samples.advantage
    error = jnp.square(value - target)
    if config.clip_vloss:
        clipped = samples.value + (value - samples.value).clip(-clip, clip)
        error = jnp.maximum(error, jnp.square(clipped - target))
    value_loss = 0.5 * error.mean()

    mean_entropy = jnp.sum(entropy, axis=1, where=ran).mean()
    total = policy_loss + config.vf_coef * value_loss - config.ent_coef * mean_entropy
    approx_kl, clip_fraction = (ratio - 1 - log_ratio).mean(), (abs(ratio - 1) > clip).mean()
    return total, jnp.array([policy_loss, value_loss, mean_entropy, approx_kl, clip_fraction])

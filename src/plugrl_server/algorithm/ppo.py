"""Proximal policy optimisation (Schulman et al., 2017)."""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.configs import PPOConfig
from plugrl_server.algorithm.returns import advantages, link_rows
from plugrl_server.algorithm.reward_scale import RewardScale
from plugrl_server.policy.actor_critic import ActorCritic, Weights
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.networks import Tensors

_log = logging.getLogger(__name__)
_LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
_APPROX_KL = _LOSSES.index("approx_kl")


class State(NamedTuple):
    optimizer: Any
    returns: Moments
    """Of the discounted return, whose deviation scales the rewards."""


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
        self._scale_rewards = RewardScale(config.gamma)
        self._estimate = jax.jit(functools.partial(estimate, config, model.policy))
        self._descend = jax.jit(functools.partial(descend, config, model.policy))

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        config, weights, ended = (
            self._config,
            self._model.weights,
            batch.terminated | batch.truncated,
        )
        before, after = link_rows(batch.slot, ended)
        reward: Any = np.sign(batch.reward) if config.clip_rewards else batch.reward
        optimizer, returns = self.state
        if config.normalize_rewards:
            returns, reward = self._scale_rewards(returns, reward, batch.slot, ended, before)
        observations = batch.observation, batch.next_observation
        samples, moments, explained_variance = self._estimate(
            weights, *observations, batch.notes, batch.steps, reward, batch.terminated, after
        )

        rate = config.learning_rate * (1 - step / config.total_steps if config.anneal_lr else 1)
        params, epochs, rng = weights.params, 0, np.random.default_rng([self._seed, step])
        while epochs < config.update_epochs:
            terms, epochs = [], epochs + 1
            for minibatches in self._shuffle(len(batch), rng):
                params, optimizer, new = self._descend(
                    params, optimizer, samples, minibatches, rate
                )
                terms.append(new)
            if config.target_kl and np.mean(terms, axis=0)[_APPROX_KL] > config.target_kl:
                break

        # Only now do the observation statistics move from those that the policy acted under.
        weights, state = Weights(params, moments), State(optimizer, returns)
        if not _is_finite((weights, state)):
            _log.warning("The update at step %d was not finite, so the weights stay", step)
            return {}
        self._model.weights, self.state = weights, state
        losses = dict(zip(_LOSSES, np.mean(terms, axis=0).tolist(), strict=True))
        losses |= {"explained_variance": float(explained_variance), "epochs": epochs}
        return {f"losses/{name}": x for name, x in losses.items()} | {"train/learning_rate": rate}

    def _shuffle(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """An epoch's row numbers, `[calls, gradient steps, rows]`."""
        parts = max(count // self._config.batch_size, 1)
        rows = rng.permutation(count)[: count - count % parts].astype(np.int32)
        # On a CPU, XLA differentiates a convolution twenty times more slowly inside a loop.
        return rows.reshape((parts, 1, -1) if self._model.inputs.images else (1, parts, -1))


def _optimizer(config: PPOConfig) -> Any:
    # On one flat vector, so that a step is a few kernels rather than a few for each array.
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def estimate(
    config: PPOConfig,
    policy: ActorCritic,
    weights: Weights,
    observation: Tensors,
    next_observation: Tensors,
    notes: Tensors,
    steps: jax.Array,
    reward: jax.Array,
    terminated: jax.Array,
    after: jax.Array,
) -> tuple[Samples, Moments, jax.Array]:
    """What to learn from, the next observation statistics, and the critic's explained variance."""
    features = policy.normalize(weights.moments, observation)
    value = policy.values(weights.params, features)
    next_value = policy.values(weights.params, policy.normalize(weights.moments, next_observation))
    advantage = advantages(
        reward, value, next_value, terminated, after, config.gamma, config.gae_lambda
    )
    samples = Samples(features, notes["action"], notes["log_prob"], steps, value, advantage)
    explained_variance = 1 - advantage.var() / (advantage + value).var()
    return samples, policy.observe(weights.moments, observation), explained_variance


def descend(
    config: PPOConfig,
    policy: ActorCritic,
    params: Tensors,
    optimizer: Any,
    samples: Samples,
    minibatches: jax.Array,
    learning_rate: jax.Array,
) -> tuple[Tensors, Any, jax.Array]:
    """A gradient step on each row of `minibatches`. Also returns the mean of the loss's terms."""

    def gradient_step(carry: tuple[Tensors, Any], rows: jax.Array) -> tuple[Any, jax.Array]:
        params, optimizer = carry
        minibatch = jax.tree.map(lambda column: column[rows], samples)
        gradient, terms = jax.grad(loss, has_aux=True)(params, minibatch, config, policy)
        direction, optimizer = _optimizer(config).update(gradient, optimizer)
        params = jax.tree.map(lambda p, d: p - learning_rate * d, params, direction)
        return (params, optimizer), terms

    if len(minibatches) == 1:
        (params, optimizer), terms = gradient_step((params, optimizer), minibatches[0])
        return params, optimizer, terms
    (params, optimizer), terms = jax.lax.scan(gradient_step, (params, optimizer), minibatches)
    return params, optimizer, terms.mean(0)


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

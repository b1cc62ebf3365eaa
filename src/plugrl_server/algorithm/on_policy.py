"""What PPO, FPO and DPPO share: advantages, a critic, and epochs on the clipped objective.

They differ only in how they tell that an action has become more likely.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plugrl_server.algorithm.base import Learner, Transitions
from plugrl_server.algorithm.on_policy_algorithm import OnPolicyConfig
from plugrl_server.algorithm.returns import advantages, link_rows
from plugrl_server.algorithm.reward_scale import RewardScale
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.network import Weights
from plugrl_server.sharding import by_shares, jit_on_all, mean_gradient

_LOSSES = ("policy_loss", "value_loss", "approx_kl", "clip_fraction", "entropy")
_APPROX_KL = _LOSSES.index("approx_kl")


class State(NamedTuple):
    optimizer: Any
    returns: Moments
    """Of the discounted return, whose deviation scales the rewards."""


class Samples(NamedTuple):
    normalized: Tensors
    notes: Tensors
    steps: jax.Array
    value: jax.Array
    advantage: jax.Array


class Comparison(NamedTuple):
    log_ratio: jax.Array
    """Of an action's probability now to that when it was taken, `[n]`."""
    weight: Any = 1.0
    """On the standardised advantage."""
    entropy: jax.Array | None = None


class OnPolicy(Learner):
    state: State
    parts = 1
    """The decisions within one transition, each of which is a sample of its own."""

    def __init__(self, config: OnPolicyConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self.policy: Any = model.policy
        # On one flat vector, so that a step is a few kernels rather than a few for each array.
        clip = optax.clip_by_global_norm(config.max_grad_norm)
        self._optimizer = optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))
        optimizer = jit_on_all(self._optimizer.init)(model.weights.params)
        self.state = State(optimizer, Moments.empty(()))
        self._scale_rewards = RewardScale(config.gamma)
        self._estimate, self._descend = jit_on_all(self.estimate), jit_on_all(self.descend)

    def prepare(self, params: Tensors, features: jax.Array, notes: Tensors) -> Tensors:
        """What `compare` needs besides the policy's notes, from before any gradient step."""
        return {}

    def compare(
        self, params: Tensors, features: jax.Array, notes: Tensors, ran: jax.Array, part: jax.Array
    ) -> Comparison:
        """`ran`, `[n, horizon]`, marks the actions that the env ran. Others had no effect."""
        raise NotImplementedError

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        config, weights, (optimizer, returns) = self.config, self.model.weights, self.state
        ended = batch.terminated | batch.truncated
        before, after = link_rows(batch.slot, ended)
        reward: Any = np.sign(batch.reward) if config.clip_rewards else batch.reward
        if config.normalize_rewards:
            returns, reward = self._scale_rewards(returns, reward, batch.slot, ended, before)
        observations = batch.observation, batch.next_observation
        samples, moments, explained_variance = self._estimate(
            weights, *observations, batch.notes, batch.steps, reward, batch.terminated, after
        )

        rates = self._rates(step)
        params, epochs, rng = weights.params, 0, np.random.default_rng([self.seed, step])
        while epochs < config.update_epochs:
            terms, epochs = [], epochs + 1
            for minibatches in self._shuffle(len(batch) * self.parts, rng):
                params, optimizer, new = self._descend(
                    params, optimizer, samples, minibatches, rates
                )
                terms.append(new)
            if config.target_kl and np.mean(terms, axis=0)[_APPROX_KL] > config.target_kl:
                break

        # Only now do the observation statistics move from those that the policy acted under.
        moments = weights.moments if config.freeze_statistics else moments
        self.model.weights = Weights(params, moments)
        self.state = State(optimizer, returns)
        losses = dict(zip(_LOSSES, np.mean(terms, axis=0).tolist(), strict=False))
        losses |= {"explained_variance": float(explained_variance), "epochs": epochs}
        return {f"losses/{k}": x for k, x in losses.items()} | {"train/learning_rate": rates[0]}

    def _rates(self, step: int) -> tuple[float, float]:
        """Of the actor and of the critic."""
        config = self.config
        left = 1 - step / config.total_steps if config.anneal_lr else 1
        actor, critic = config.learning_rate, config.critic_learning_rate
        critic = actor if critic is None else critic
        return left * actor * (step >= config.critic_warmup_steps), left * critic

    def _shuffle(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """An epoch's sample numbers, `[calls, gradient steps, samples]`."""
        steps = max(count // self.config.batch_size, 1)
        # Unsigned, which spares XLA the handling of negative indices.
        rows = rng.permutation(count)[: count - count % steps].astype(np.uint32)
        # On a CPU, XLA differentiates a convolution twenty times more slowly inside a loop.
        return rows.reshape((steps, 1, -1) if self.model.inputs.images else (1, steps, -1))

    def estimate(
        self,
        weights: Weights,
        observation: Tensors,
        next_observation: Tensors,
        notes: Tensors,
        steps: jax.Array,
        reward: jax.Array,
        terminated: jax.Array,
        after: jax.Array,
    ) -> tuple[Samples, Moments, jax.Array]:
        """What to learn from, the next observation statistics, and the explained variance."""
        config, policy, (params, moments) = self.config, self.policy, weights

        def appraise(rows: tuple[Tensors, Tensors, Tensors]) -> tuple[Any, ...]:
            features, next_features = (policy.encode_all(params, x) for x in rows[:2])
            values = policy.value(params, features), policy.value(params, next_features)
            return *values, self.prepare(params, features, rows[2])

        normalized = policy.normalize(moments, observation)
        rows = normalized, policy.normalize(moments, next_observation), notes
        value, next_value, prepared = by_shares(appraise, rows)
        advantage = advantages(
            reward, value, next_value, terminated, after, config.gamma, config.gae_lambda
        )
        samples = Samples(normalized, notes | prepared, steps, value, advantage)
        explained_variance = 1 - advantage.var() / (advantage + value).var()
        return samples, policy.observe(moments, observation), explained_variance

    def descend(
        self,
        params: Tensors,
        optimizer: Any,
        samples: Samples,
        minibatches: jax.Array,
        rates: tuple[jax.Array, jax.Array],
    ) -> tuple[Tensors, Any, jax.Array]:
        """A gradient step on each row of `minibatches`. Also returns the loss's mean terms."""

        def loss(params: Tensors, picked: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
            return self.loss(params, jax.tree.map(lambda x: x[picked[0]], samples), *picked[1:])

        def gradient_step(carry: tuple[Tensors, Any], picked: jax.Array) -> tuple[Any, jax.Array]:
            (params, optimizer), (rows, part) = carry, jnp.divmod(picked, self.parts)
            advantage = samples.advantage[rows]
            if self.config.norm_adv and len(advantage) > 1:
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gradient, terms = mean_gradient(loss, params, (rows, part, advantage))
            direction, optimizer = self._optimizer.update(gradient, optimizer)
            params = {
                k: x - rates[k.startswith("critic.")] * direction[k] for k, x in params.items()
            }
            return (params, optimizer), jnp.array(terms)

        if len(minibatches) == 1:
            (params, optimizer), terms = gradient_step((params, optimizer), minibatches[0])
            return params, optimizer, terms
        (params, optimizer), terms = jax.lax.scan(gradient_step, (params, optimizer), minibatches)
        return params, optimizer, terms.mean(0)

    def loss(
        self, params: Tensors, samples: Samples, part: jax.Array, advantage: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Each sample's clipped objective with the critic's error, and its `_LOSSES`."""
        config, features = self.config, self.policy.encode(params, samples.normalized)
        ran = jnp.arange(self.model.horizon) < samples.steps[:, None]
        log_ratio, weight, entropy = self.compare(params, features, samples.notes, ran, part)
        ratio, clip, advantage = jnp.exp(log_ratio), config.clip_coef, weight * advantage
        policy_loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage)

        value, target = self.policy.value(params, features), samples.value + samples.advantage
        error = jnp.square(value - target)
        if config.clip_vloss:
            clipped = samples.value + (value - samples.value).clip(-clip, clip)
            error = jnp.maximum(error, jnp.square(clipped - target))
        value_loss = 0.5 * error

        total = policy_loss + config.vf_coef * value_loss
        terms = [policy_loss, value_loss, ratio - 1 - log_ratio, 1.0 * (abs(ratio - 1) > clip)]
        if entropy is None:
            return total, terms
        return total - config.ent_coef * entropy, [*terms, entropy]

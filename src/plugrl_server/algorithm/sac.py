"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018).

y           = r + gamma (1 - terminated) (min Q_target(s', a') - alpha log p(a')),  a' ~ p(s')
critic loss = the sum over both of (Q(s, a) - y)^2
actor loss  = alpha log p(a) - min Q(s, a),  a ~ p(s)
alpha loss  = -alpha (log p(a) - the numbers in an action)
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plugrl_protocol.seeds import uniform
from plugrl_server.algorithm.base import Learner, Transitions
from plugrl_server.algorithm.replay import Experience, Replay
from plugrl_server.algorithm.sac_algorithm import OffPolicyConfig, SACConfig
from plugrl_server.policy.base import STATE, Actor, Arrays
from plugrl_server.policy.layers import Tensors
from plugrl_server.policy.model import Model
from plugrl_server.policy.moments import Moments
from plugrl_server.policy.network import Weights, normal
from plugrl_server.sharding import everywhere, jit_on_all, mean_gradient

_BLOCK = 64
"""Gradient steps in one call."""
_METRICS = ("losses/q_loss", "losses/actor_loss", "losses/entropy", "train/temperature")


class State(NamedTuple):
    target: Tensors
    log_alpha: jax.Array
    optimizers: tuple[Any, Any, Any]
    """Of the critics, the actor and the temperature."""
    gradient_steps: Any


class SoftUpdate:
    """The gradient steps, which ERL takes too."""

    def __init__(self, config: OffPolicyConfig, model: Model) -> None:
        self._config, self._policy = config, model.policy
        self._size: int = model.horizon * model.policy.spec.action_space.size
        self.replay = Replay(config.buffer_size, model.inputs.state_size, self._size)
        rates = config.critic_learning_rate, config.learning_rate, config.critic_learning_rate
        self._optimizers = [optax.adam(rate) for rate in rates]
        self._block = jit_on_all(self._run_block)

    def init(self, params: Tensors) -> State:
        (actor, critics), log_alpha = (
            split(params),
            jnp.float32(math.log(self._config.init_temperature)),
        )
        pairs = zip(self._optimizers, (critics, actor, log_alpha), strict=True)
        optimizers: Any = tuple(jax.jit(optimizer.init)(x) for optimizer, x in pairs)
        return everywhere(State(critics, log_alpha, optimizers, np.int32(0)))

    def __call__(
        self, weights: Weights, state: State, count: int, rng: np.random.Generator
    ) -> tuple[Tensors, State, dict[str, float]]:
        """Take `count` gradient steps."""
        params, metrics = weights.params, {}
        for done in range(0, count, _BLOCK):
            rows = self.replay.sample(rng, (_BLOCK, self._config.batch_size))
            keys = rng.integers(2**32, size=rows.shape[:2], dtype=np.uint32)
            steps = min(count - done, _BLOCK)
            params, state, terms = self._block(params, state, weights.moments, rows, keys, steps)
            metrics = dict(zip(_METRICS, np.asarray(terms).tolist(), strict=True))
        return params, state, metrics | {"train/gradient_steps": int(state.gradient_steps)}

    def _run_block(
        self,
        params: Tensors,
        state: State,
        moments: Moments,
        rows: jax.Array,
        keys: jax.Array,
        steps: int,
    ) -> tuple[Tensors, State, jax.Array]:
        noise = normal(keys.ravel(), 2, self._size).reshape(*keys.shape, 2, -1)

        def step(index: jax.Array, carry: Any) -> Any:
            batch = self.replay.split(rows[index])
            seen = [
                self._policy.normalize(moments, {STATE: x})[STATE]
                for x in (batch.state, batch.next_state)
            ]
            batch = batch._replace(state=seen[0], next_state=seen[1])
            params, state, terms = self.step(carry[0], carry[1], batch, noise[index])
            return params, state, carry[2] + terms / steps

        return jax.lax.fori_loop(0, steps, step, (params, state, jnp.zeros(len(_METRICS))))

    def target(
        self, actor: Tensors, state: State, batch: Experience, noise: jax.Array
    ) -> jax.Array:
        policy: Any = self._policy
        action, log_prob = policy.sample(actor, batch.next_state, noise)
        best = policy.q_values(state.target, batch.next_state, action).min(0)
        soft = best - jnp.exp(state.log_alpha) * log_prob
        return batch.reward + self._config.gamma * (1 - batch.terminated) * soft

    def step(
        self, params: Tensors, state: State, batch: Experience, noise: jax.Array
    ) -> tuple[Tensors, State, jax.Array]:
        policy: Any = self._policy
        (actor, critics), alpha = split(params), jnp.exp(state.log_alpha)
        optimizers: list[Any] = []

        def descend(x: Any, gradient: Any) -> Any:
            index = len(optimizers)
            change, optimizer = self._optimizers[index].update(gradient, state.optimizers[index])
            optimizers.append(optimizer)
            return optax.apply_updates(x, change)

        def critic_loss(critics: Tensors, rows: Any) -> tuple[jax.Array, jax.Array]:
            (batch, _), y = rows, self.target(actor, state, *rows)
            loss = jnp.square(policy.q_values(critics, batch.state, batch.action) - y).sum(0)
            return loss, loss

        def actor_loss(actor: Tensors, rows: Any) -> tuple[jax.Array, Any]:
            action, log_prob = policy.sample(actor, *rows)
            loss = alpha * log_prob - policy.q_values(critics, rows[0], action).min(0)
            return loss, (loss, -log_prob)

        gradient, q_loss = mean_gradient(critic_loss, critics, (batch, noise[:, 0]))
        critics = descend(critics, gradient)
        gradient, (loss, entropy) = mean_gradient(actor_loss, actor, (batch.state, noise[:, 1]))
        actor = descend(actor, gradient)
        log_alpha = descend(state.log_alpha, alpha * (entropy + self._size))
        target = optax.incremental_update(critics, state.target, self._config.tau)
        state = State(target, log_alpha, tuple(optimizers), state.gradient_steps + 1)
        return actor | critics, state, jnp.array([q_loss, loss, entropy, alpha])


def split(params: Tensors) -> tuple[Tensors, Tensors]:
    """The actor's, and the critics'."""
    actor = {name: x for name, x in params.items() if not name.startswith("critic.")}
    return actor, {name: x for name, x in params.items() if name not in actor}


class SAC(Learner):
    replay: Replay

    def __init__(self, config: SACConfig, model: Model, seed: int) -> None:
        super().__init__(config, model, seed)
        self._update = SoftUpdate(config, model)
        self.replay, self.state = self._update.replay, self._update.init(model.weights.params)
        if config.policy_checkpoint_path is None:
            self.actor = _RandomAtFirst(self)

    def learn(self, batch: Transitions, step: int) -> dict[str, float]:
        config, weights = self.config, self.model.weights
        self.replay.add(batch)
        due = [
            max(x - config.learning_starts, 0) * config.update_ratio
            for x in (step, step + len(batch))
        ]
        rng = np.random.default_rng([self.seed, step])
        params, self.state, metrics = self._update(
            weights, self.state, int(due[1]) - int(due[0]), rng
        )
        self.model.weights = weights._replace(params=params)
        return metrics


class _RandomAtFirst(Actor):
    def __init__(self, sac: SAC) -> None:
        self._sac, self._model, self._explores = sac, sac.model, True
        self.inputs, self.horizon, self.row_bytes = (
            sac.model.inputs,
            sac.model.horizon,
            sac.model.row_bytes,
        )

    def act(self, inputs: Arrays, keys: np.ndarray) -> tuple[np.ndarray, Arrays]:
        self._explores = self._explores and not self._sac.state.gradient_steps
        if not self._explores:
            return self._model.act(inputs, keys)
        policy: Any = self._model.policy
        action = 2 * uniform(keys, policy.action_size) - 1
        return policy.to_env(action).swapaxes(0, 1), {"action": action}

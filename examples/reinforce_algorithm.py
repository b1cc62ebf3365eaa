"""An algorithm plugin: REINFORCE (Williams, 1992), with the batch's mean return as its baseline.

plugrl train classic-v1 examples/reinforce_algorithm.py --num-envs 16
"""

from dataclasses import dataclass

import jax
import optax

from plugrl_protocol.common.flags import require_at_least, require_fraction
from plugrl_server.algorithm.base import Learner
from plugrl_server.algorithm.configs import TrainingConfig
from plugrl_server.algorithm.returns import chain_sum, link_rows
from plugrl_server.registry import register_algorithm


@register_algorithm("reinforce", default={"global_steps": 81_920})
@dataclass
class ReinforceConfig(TrainingConfig):
    """The plain policy gradient."""

    buffer_size: int = 4096
    """Transitions in an update."""
    learning_rate: float = 0.01
    """Adam's step size."""
    gamma: float = 0.97
    """Discount for each chunk."""

    def __post_init__(self):
        super().__post_init__()
        require_at_least(1, self, "buffer_size", prefix="algo.")
        require_fraction(self, "gamma", prefix="algo.")

    @property
    def steps_per_update(self):
        return self.buffer_size

    def learner(self, model, seed):
        return Reinforce(self, model, seed)


class Reinforce(Learner):
    def __init__(self, config, model, seed):
        super().__init__(config, model, seed)
        self.adam = optax.adam(config.learning_rate)
        self.state = self.adam.init(model.weights.params)  # Checkpoints keep this.
        self.descend = jax.jit(self.descend)

    def learn(self, batch, step):
        _, after = link_rows(batch.slot, batch.terminated | batch.truncated)
        rows = batch.observation, batch.notes["action"], batch.reward, batch.steps, after
        self.model.weights, self.state, loss = self.descend(self.model.weights, self.state, *rows)
        return {"losses/policy": loss}

    def descend(self, weights, state, observation, action, reward, steps, after):
        network, returns = self.model.policy, chain_sum(reward, after, self.config.gamma)
        advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
        ran = jax.numpy.arange(self.model.horizon) < steps[:, None]

        def loss_of(params):
            features = network.encode(params, network.normalize(weights.moments, observation))
            log_prob, _ = network.assess(params, features, action)
            return -(advantage * log_prob.sum(1, where=ran)).mean()

        loss, gradient = jax.value_and_grad(loss_of)(weights.params)
        change, state = self.adam.update(gradient, state)
        return weights._replace(params=optax.apply_updates(weights.params, change)), state, loss

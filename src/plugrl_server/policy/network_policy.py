"""Serves a network policy, which takes its shape from a checkpoint or from its first client."""

import hashlib
import logging

from plugrl_protocol.errors import printable
from plugrl_server import trees
from plugrl_server.checkpoints import MODEL, Checkpoint
from plugrl_server.policy.actor_critic import ActorCritic, Weights
from plugrl_server.policy.base import EnvDescription
from plugrl_server.policy.configs import NetworkConfig
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec

_log = logging.getLogger(__name__)


class NetworkPolicy:
    def __init__(
        self, config: NetworkConfig, seed: int, device: str, trains: bool, saved: Checkpoint | None
    ) -> None:
        self._config, self._seed, self._device, self._trains = config, seed, device, trains
        self._origin = f"fresh, seed {seed}, {config}"
        self.model: Model | None = None
        self._is_loaded = saved is not None
        if saved is not None:
            saved.policy.check_flags(config, saved.path)
            policy = ActorCritic(saved.policy)
            self._build(policy, trees.load(saved, MODEL, like=policy.init(seed)))
            self._origin = hashlib.sha256(saved.read(MODEL)).hexdigest()
            _log.info("Loaded %s from %s", saved.policy.name, saved.path)
        elif not trains:
            _log.warning(
                "No checkpoint was given, so the policy is freshly initialised and untrained"
            )

    def actor_for(self, env: EnvDescription) -> Model:
        if self.model is None:
            config = self._config
            policy = ActorCritic(spec := PolicySpec.for_env(config, env))
            self._build(policy, policy.init(self._seed, config.init_log_std or 0.0))
            inputs = printable(str(spec.inputs))
            _log.info("Built %s from %s to %s", spec.name, inputs, spec.action_space)
        assert self.model is not None
        self.model.policy.spec.check_env(env)
        return self.model

    def forget_shape(self) -> None:
        """Let the next client size the policy, if the one that did has left nothing behind."""
        if not self._is_loaded:
            self.model = None

    def _build(self, policy: ActorCritic, weights: Weights) -> None:
        self.model = Model(policy, weights, self._config.deterministic, self._trains)

    def metadata(self) -> dict[str, object]:
        config, spec = self._config, (model := self.model) and model.policy.spec
        return {
            "policy": spec.name if spec else config.name,
            "action_horizon": spec.horizon if spec else config.action_horizon or 1,
            "action_dim": spec.action_space.dim if spec else config.action_dim,
            "device": self._device,
            "action_selection": "deterministic" if config.deterministic else "sampled",
        }

    def fingerprint(self) -> bytes:
        return f"{self._origin}, {self._config.deterministic}".encode()

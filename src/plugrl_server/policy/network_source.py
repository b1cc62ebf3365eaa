"""Serves a network policy, which takes its shape from a checkpoint or from its first client."""

import hashlib
import importlib
import logging

from plugrl_protocol.errors import printable
from plugrl_server import trees
from plugrl_server.checkpoints import MODEL
from plugrl_server.policy.base import EnvDescription, Policy
from plugrl_server.policy.configs import NetworkConfig, Occasion
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec

_log = logging.getLogger(__name__)


class NetworkPolicy(Policy):
    def __init__(self, config: NetworkConfig, occasion: Occasion, device: str) -> None:
        self._config, self._occasion, self._device = config, occasion, device
        algo, saved = occasion.algo, occasion.saved
        was_greedy = saved is not None and saved.is_greedy and not algo.trains
        self._is_greedy = config.deterministic or algo.is_greedy or was_greedy
        self._origin = f"fresh, seed {occasion.seed}, {config}"
        self.model: Model | None = None
        _log.info("The policy runs on %s", device)
        if algo.trains:
            importlib.import_module("optax")  # Now, while the clients are still building.
        if saved is not None:
            saved.policy.check_flags(config, algo, saved.path)
            self.model = self._build(saved.policy)
            self.model.weights = trees.load(saved, MODEL, like=self.model.weights)
            self._origin = hashlib.sha256(saved.read(MODEL)).hexdigest()
            _log.info("Loaded %s from %s", saved.policy.name, saved.path)
        elif not algo.trains:
            _log.warning(
                "No checkpoint was given, so the policy is freshly initialised and untrained"
            )

    def actor_for(self, env: EnvDescription) -> Model:
        if self.model is None:
            spec = PolicySpec.for_env(self._config, self._occasion.algo, env)
            self.model = self._build(spec)
            _log.info(
                "Built %s from %s to %s", spec.name, printable(str(spec.inputs)), spec.action_space
            )
        self.model.policy.spec.check_env(env)
        return self.model

    def forget_shape(self) -> None:
        if self._occasion.saved is None:
            self.model = None

    def _build(self, spec: PolicySpec) -> Model:
        network, occasion = spec.kind.network(spec), self._occasion
        weights = network.init(occasion.seed, self._config)
        return Model(network, weights, self._is_greedy, occasion.algo.trains)

    def metadata(self) -> dict[str, object]:
        config, spec = self._config, (model := self.model) and model.policy.spec
        return {
            "policy": spec.name if spec else config.name,
            "action_horizon": spec.horizon if spec else config.action_horizon or 1,
            "action_dim": spec.action_space.dim if spec else config.action_dim,
            "device": self._device,
            "action_selection": "deterministic" if self._is_greedy else "sampled",
        }

    def fingerprint(self) -> bytes:
        return f"{self._origin}, {self._config.deterministic}".encode()

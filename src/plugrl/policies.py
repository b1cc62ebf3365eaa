"""`plugrl.load_policy`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.observation import Observation
from plugrl_protocol.seeds import EpisodeSeeds
from plugrl_server import checkpoints
from plugrl_server.algorithm.configs import EvalConfig
from plugrl_server.device import require_jax, reserve_no_memory
from plugrl_server.policy.base import STATE
from plugrl_server.policy.configs import NetworkConfig, Occasion
from plugrl_server.registry import POLICIES


class LoadedPolicy:
    """From a batch of n observations to actions `[n, horizon, *shape]`, as a server would give."""

    def __init__(self, model: Any, seed: int, policy_id: str) -> None:
        self._model, self._seeds_of, self._rows = model, EpisodeSeeds(seed), 0
        self.spec, self.policy_id = model.policy.spec, policy_id

    def __call__(self, observation: Any, seeds: np.ndarray | None = None) -> np.ndarray:
        """Takes an `Observation`, a map with `images` and `states`, or the one array that it sees.

        `seeds` decide each row's noise.
        """
        seen, wanted = self._read(observation), self._model.inputs
        parts = [x for key, x in seen.images.items() if key in wanted.images]
        parts += [x for key, x in seen.states.items() if key in wanted.states]
        if len(sizes := sorted({len(x) for x in parts})) > 1 or sizes == [0]:
            raise PlugRLError(f"Each part of a batch needs the same rows, at least 1, not {sizes}")
        inputs, count = wanted.select(seen), sizes[0]
        if any(x.dtype != np.uint8 for name, x in inputs.items() if name != STATE):
            raise PlugRLError("The policy takes images as uint8, from 0 to 255")
        if seeds is None:
            seeds, self._rows = self._seeds_of(self._rows + np.arange(count)), self._rows + count
        elif np.shape(seeds) != (count,):
            raise PlugRLError(f"seeds needs a number for each of the {count} rows")
        chunk, _ = self._model.act(inputs, np.asarray(seeds).astype(np.uint32))
        return np.array(chunk.swapaxes(0, 1))

    def _read(self, given: Any) -> Observation:
        wanted = self._model.inputs
        if isinstance(given, Observation):
            return given
        if not isinstance(given, Mapping):
            if len(wanted.states) + len(wanted.images) > 1 or np.ndim(given) < 2:
                raise PlugRLError(f"The policy takes a batch, with {wanted} in each row")
            given = dict.fromkeys([*wanted.states, *wanted.images], given)
        flat = {k: x for k, x in given.items() if k != "text" and not isinstance(x, Mapping)}
        images, states = (
            {k: np.asarray(x) for k, x in {**flat, **given.get(kind, {})}.items()}
            for kind in ("images", "states")
        )
        return Observation(
            {k: x for k, x in images.items() if x.ndim == 4},
            {k: x for k, x in states.items() if x.ndim},
        )


def load_policy(
    path: str | os.PathLike[str], deterministic: bool = False, seed: int = 0
) -> LoadedPolicy:
    """The checkpoint in a step folder, or the latest of a run folder, on JAX's default device."""
    require_jax(config := NetworkConfig(deterministic=deterministic))
    saved = checkpoints.find(Path(path).expanduser())
    if (name := saved.policy.name) not in POLICIES.entries:
        raise PlugRLError(f"{saved.path} holds a {name}; import the plugin that registers it first")
    reserve_no_memory()

    from plugrl_server.policy.network_source import NetworkPolicy

    policy = NetworkPolicy(config, Occasion(EvalConfig(), seed, saved), "JAX's default device")
    return LoadedPolicy(policy.model, seed, policy.fingerprint().decode())

"""`plugrl clone`."""

import contextlib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic

from plugrl.evaluate import eval_command
from plugrl.trajectories import CLIENT_CONFIG, Trajectories
from plugrl_env_client.runner.results import EPISODES
from plugrl_protocol.common.command import HELP, Signals, UsageError, parse, specialized
from plugrl_protocol.common.console import say
from plugrl_protocol.common.flags import require_at_least, require_between, require_positive
from plugrl_protocol.common.json_files import write_json
from plugrl_protocol.common.run_folder import RUNS, OutputOptions, RunFolder
from plugrl_protocol.errors import PlugRLError
from plugrl_server import checkpoints
from plugrl_server.algorithm.configs import AlgorithmConfig
from plugrl_server.cli import split_words
from plugrl_server.config import PolicyT, ServerConfig
from plugrl_server.device import require_jax
from plugrl_server.main import results_in
from plugrl_server.metrics import Metrics
from plugrl_server.policy.configs import NetworkConfig, Occasion
from plugrl_server.registry import POLICIES

ABOUT = "Train a policy to act as in the trajectories that runs have recorded."
_USAGE = "plugrl clone <policy> <run-folder>..."


@dataclass
class CloningConfig(AlgorithmConfig):
    """Behaviour cloning."""

    name: ClassVar[str] = "clone"
    trains: ClassVar[bool] = True

    global_steps: int = 20_000
    """Gradient steps."""
    batch_size: int = 256
    """Chunks in a gradient step."""
    learning_rate: float = 2e-3
    """Adam's step size, which falls to zero along a cosine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "batch_size", prefix="algo.")
        require_positive(self, "learning_rate", prefix="algo.")


@dataclass(kw_only=True)
class CloneFlags(OutputOptions, Generic[PolicyT]):
    seed: int = 0
    """Of the first weights and the sampling."""
    policy: PolicyT
    algo: CloningConfig = field(default_factory=CloningConfig)

    def __post_init__(self) -> None:
        require_between(0, 2**63 - 1, self, "seed")
        if self.resume:
            raise PlugRLError("To clone further, give the run as --algo.policy-checkpoint-path")


def clone(args: Sequence[str]) -> None:
    words, flags = split_words(args)
    wants_help = bool(set(flags) & set(HELP))
    if wants_help and not words:
        print(f"usage: {_USAGE} [flags]\n\n{ABOUT}\n\nAdd --help after a policy for the flags.")
        sys.exit(0)
    if len(words) < 2 and not wants_help:
        raise UsageError(f"Name a policy and then the runs: {_USAGE} [flags]")
    policy = POLICIES.find(words[0])["default"]
    if not _can_be_cloned(policy):
        raise PlugRLError(f"{policy.name} cannot be cloned; use {POLICIES.names(_can_be_cloned)}")
    schema, default = specialized(CloneFlags, policy), CloneFlags(policy=policy)
    config = parse(schema, flags, _USAGE, default=default, description=ABOUT)
    require_jax(config.policy)
    sources = [Path(word) for word in words[1:]]
    target = RUNS / config.name_run(f"{policy.name}-clone")
    # --overwrite replaces a clone, but would leave a client's files beside another's config.
    if (target / EPISODES).exists() or target.resolve() in map(Path.resolve, sources):
        raise PlugRLError(f"{target} holds a run's episodes; give the clone another --exp-name")
    trajectories = Trajectories(sources)

    def results(path: Path) -> list[Path]:
        return [*results_in(path, path / checkpoints.FOLDER), path / CLIENT_CONFIG]

    with RunFolder(config, "server", "clone", results).claimed() as folder:
        _train(config, trajectories, folder)


def _can_be_cloned(policy: object) -> bool:
    return isinstance(policy, NetworkConfig) and policy.imitates


def _train(config: CloneFlags[Any], trajectories: Trajectories, folder: RunFolder) -> None:
    algo, path = config.algo, config.algo.policy_checkpoint_path
    as_server = ServerConfig(policy=config.policy, algo=algo, show_metric_table=False)
    occasion = Occasion(algo, config.seed, checkpoints.find(path) if path else None)
    model = config.policy.start(occasion).actor_for(trajectories.env)

    from plugrl_server import trees
    from plugrl_server.algorithm import cloning

    data = trajectories.read(model.inputs, model.horizon)
    say(f"Cloning {len(data.ran):,} steps of {len(trajectories.files):,} episodes")
    about = {"env": trajectories.env.name, "policy": model.policy.spec.name, "algorithm": algo.name}
    folder.record(**about, seed=config.seed, checkpoints=checkpoints.FOLDER)
    write_json(folder.path / CLIENT_CONFIG, trajectories.config_for_clone())
    settings = algo.global_steps, algo.batch_size, algo.learning_rate, config.seed
    metrics = Metrics(folder.path, as_server, 0, algo.global_steps, "")
    with Signals().held() as signals, contextlib.closing(metrics):
        for step, weights, loss in cloning.clone(
            model.policy, model.weights, data, *settings, must_stop=lambda: bool(signals.received)
        ):
            if not math.isfinite(loss):
                raise PlugRLError(f"The loss is {loss} at step {step}; lower --algo.learning-rate")
            metrics.write({"step": step, "rollout/reward": None, "losses/imitation_loss": loss})
            if signals.received or step == algo.global_steps:
                saved = checkpoints.Checkpoint(algo.name, model.policy.spec, step, step, 0)
                files = {checkpoints.MODEL: trees.to_bytes(weights)}
                saved.save(folder.path / checkpoints.FOLDER, files)
                say(f"Saved {saved.path}. Score it: {eval_command(folder.path, config.policy)}")
                signals.check()

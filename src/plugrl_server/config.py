"""The server's settings. Each field is a flag."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from plugrl_protocol.common.flags import require_at_least, require_between, require_positive
from plugrl_protocol.common.run_folder import OutputOptions
from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.configs import AlgorithmConfig
from plugrl_server.policy.configs import NetworkConfig, PolicyConfig
from plugrl_server.registry import ALGORITHMS, POLICIES
from plugrl_server.serving.options import ListenOptions
from plugrl_server.tracking import TrackConfig

BRING_YOUR_OWN = (
    "Serve such a model with python-policy, or run its own server: "
    "our client speaks the openpi protocol"
)
PolicyT = TypeVar("PolicyT", bound=PolicyConfig)
AlgorithmT = TypeVar("AlgorithmT", bound=AlgorithmConfig)


@dataclass(kw_only=True)
class ServingOptions:
    seed: int | None = None
    """Seed of the run: 0, or that of the run being resumed."""
    checkpoint_base_dir: Path | None = None
    """Keep checkpoints in <dir>/<exp-name>/ instead of the run's folder."""
    save_every_seconds: float = 120
    """Save a checkpoint at least this often, if there has been an update."""
    keep_checkpoints: int = 3
    """Keep this many of the latest checkpoints, and the best. 0 keeps all."""
    feedback_wait_timeout: float | None = None
    """Close a connection that owes feedback and has been silent for this many seconds."""
    hoard_timeout: float = 120
    """Give a client's counted episodes to another once it has been silent for this many seconds."""
    mini_infer_batch_size: int | None = None
    """Wait up to 10 ms for requests from this many envs before running the policy."""
    show_progress_bar: bool = True
    """Show a bar of the steps so far."""
    show_metric_table: bool = True
    """Show a line of metrics now and then."""
    track: TrackConfig = field(default_factory=TrackConfig)

    def __post_init__(self) -> None:
        require_between(0, 2**63 - 1, self, "seed")
        require_positive(self, "feedback_wait_timeout", "hoard_timeout", "save_every_seconds")
        require_at_least(0, self, "keep_checkpoints")
        require_at_least(1, self, "mini_infer_batch_size")


@dataclass(kw_only=True)
class ServerConfig(OutputOptions, ListenOptions, ServingOptions, Generic[PolicyT, AlgorithmT]):
    """Serve a policy to env clients, and train it on what they send back."""

    policy: PolicyT
    algo: AlgorithmT

    def __post_init__(self) -> None:
        ListenOptions.__post_init__(self)
        ServingOptions.__post_init__(self)
        _require_fit(self.policy, self.algo)
        is_fresh = not (self.resume or self.algo.policy_checkpoint_path)
        if is_fresh and getattr(self.algo, "freeze_statistics", False):
            raise PlugRLError(
                "Fine-tuning (--algo.freeze-statistics) needs a policy to start from; "
                "give --algo.policy-checkpoint-path"
            )


def _require_fit(policy: PolicyConfig, algo: AlgorithmConfig) -> None:
    if not algo.fits(policy):
        others = ALGORITHMS.names(lambda other: other.fits(policy))
        hint = f" {BRING_YOUR_OWN}" * ((algo.name, policy.name) == ("dppo", "fpo-policy"))
        raise PlugRLError(
            f"{algo.name} cannot train {policy.name}. {algo.name} takes "
            f"{POLICIES.names(algo.fits)}, and {policy.name} goes with {others}.{hint}"
        )
    if algo.policy_checkpoint_path is not None and not isinstance(policy, NetworkConfig):
        raise PlugRLError(f"{policy.name} has no weights for --algo.policy-checkpoint-path")
    if algo.trains and not algo.is_greedy and getattr(policy, "deterministic", False):
        raise PlugRLError(
            f"{algo.name} learns from sampled actions; leave out --policy.deterministic"
        )

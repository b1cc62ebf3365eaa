"""The server's settings. Each field is a flag."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from plugrl_protocol.common.flags import require_at_least, require_between, require_positive
from plugrl_protocol.common.run_folder import OutputOptions
from plugrl_server.algorithm.configs import AlgorithmConfig
from plugrl_server.policy.configs import PolicyConfig

PolicyT = TypeVar("PolicyT", bound=PolicyConfig)
AlgorithmT = TypeVar("AlgorithmT", bound=AlgorithmConfig)


@dataclass(kw_only=True)
class ServingOptions:
    seed: int | None = None
    """Seed of the run: 0, or that of the run being resumed."""
    checkpoint_base_dir: Path | None = None
    """Keep checkpoints in <dir>/<exp-name>/ instead of the run's folder."""
    feedback_wait_timeout: float | None = None
    """Close a connection that owes feedback and has been silent for this many seconds."""
    mini_infer_batch_size: int | None = None
    """Wait up to 10 ms for requests from this many envs before running the policy."""
    show_progress_bar: bool = True
    """Show a bar of the steps so far."""
    show_metric_table: bool = True
    """Show a line of metrics now and then."""

    def __post_init__(self) -> None:
        require_between(0, 2**63 - 1, self, "seed")
        require_positive(self, "feedback_wait_timeout")
        require_at_least(1, self, "mini_infer_batch_size")


@dataclass(kw_only=True)
class ServerConfig(OutputOptions, ServingOptions, Generic[PolicyT, AlgorithmT]):
    """Serve a policy to env clients, and train it on what they send back."""

    host: str = "127.0.0.1"
    """Any but a loopback address needs PLUGRL_API_KEY or --allow-unauthenticated."""
    port: int = 8000
    """0 picks a free one."""
    allow_unauthenticated: bool = False
    """Let whoever can reach the port connect."""
    policy: PolicyT
    algo: AlgorithmT

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(0, 65535, self, "port")
        self.algo.check_policy(self.policy)

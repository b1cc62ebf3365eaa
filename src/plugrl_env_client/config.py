"""The client's settings. Each field is a flag."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from plugrl_protocol.common.flags import require_at_least, require_between, require_positive
from plugrl_protocol.common.run_folder import OutputOptions
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import MAX_GROUPS
from plugrl_protocol.rows import MAX_ENVS

EnvConfig = TypeVar("EnvConfig")


@dataclass
class RunnerConfig:
    """How episodes are played."""

    seed: int | None = None
    """Base seed of the episodes. Drawn and recorded if not given."""
    first_episode: int = 0
    """First episode id: re-run one episode, or split a run over machines."""
    replan_steps: int | None = None
    """Run only this many actions of each chunk."""
    max_episode_steps: int | None = None
    """Truncate episodes after this many env steps, in place of the env's own limit."""
    groups: int | None = None
    """Groups of envs that take turns to step and to wait. By default two, where that pays."""
    use_env_lock: bool = False
    """Build envs one process at a time."""
    pass_proc_id: bool = False
    """Give the env `process_id` and `total_processes` instead of None."""
    start_method: Literal["spawn", "fork", "forkserver"] = "spawn"
    """How worker processes start."""

    def __post_init__(self) -> None:
        require_between(0, 2**63 - 1, self, "seed", prefix="runner.")
        require_between(0, 2**62, self, "first_episode", prefix="runner.")
        require_at_least(1, self, "replan_steps", "max_episode_steps", prefix="runner.")
        require_between(1, MAX_GROUPS, self, "groups", prefix="runner.")


@dataclass(kw_only=True)
class WorkerOptions:
    num_envs: int = 1
    """Envs in each process."""
    num_procs: int = 1
    """Worker processes."""
    connect_timeout: float = 120
    """Seconds to wait for a server."""
    reuse_feedback_obs: bool = True
    """Send each observation once, if the server allows it."""
    runner: RunnerConfig = field(default_factory=RunnerConfig)

    def __post_init__(self) -> None:
        require_between(1, MAX_ENVS, self, "num_envs")
        require_at_least(1, self, "num_procs")
        require_positive(self, "connect_timeout")


@dataclass(kw_only=True)
class PlanOptions(WorkerOptions):
    num_episodes: int | None = None
    """Episodes for each process. By default one an env, or until a training server stops."""
    total_episodes: int | None = None
    """Episodes over all processes, instead of --num-episodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "num_episodes", "total_episodes")
        if self.num_episodes is not None and self.total_episodes is not None:
            raise PlugRLError("Choose one of --num-episodes and --total-episodes")

    def episodes_of(self, process_id: int) -> int | None:
        if self.total_episodes is None:
            return self.num_episodes
        return len(range(process_id, self.total_episodes, self.num_procs))


@dataclass(kw_only=True)
class ClientConfig(OutputOptions, PlanOptions, Generic[EnvConfig]):
    """Run envs against a policy server, and record their episodes under runs/."""

    server_host: str = "127.0.0.1"
    """A name, an IP address, or a ws:// or wss:// URL."""
    server_port: int = 8000
    """Used unless the host is a URL with a port of its own."""
    reconnect_on_server_stop: bool = False
    """When the server's run ends, wait for another instead of exiting."""
    env: EnvConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, 65535, self, "server_port")

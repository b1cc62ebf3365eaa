"""The client's settings. Each field is a flag."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from plugrl_protocol.common.flags import require_at_least, require_between, require_positive
from plugrl_protocol.common.run_folder import OutputOptions
from plugrl_protocol.common.tcp import PeerOptions
from plugrl_protocol.errors import PlugRLError, missing_extra
from plugrl_protocol.messages import MAX_GROUPS
from plugrl_protocol.rows import MAX_ENVS

EnvConfig = TypeVar("EnvConfig")
LOCAL_CLUSTER = "local"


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
    """Groups of envs that take turns to step. By default one or two, and more on a slow link."""
    use_env_lock: bool = False
    """Build envs one process at a time."""
    pass_proc_id: bool = False
    """Give the env `process_id` and `total_processes` instead of None."""
    start_method: Literal["spawn", "fork", "forkserver", "inline"] = "spawn"
    """How worker processes start. `inline` runs the only worker in this one, for a debugger."""
    hang_timeout: float = 300
    """Replace a worker that is stuck in its env for this many seconds; ten times that to build."""

    def __post_init__(self) -> None:
        require_between(0, 2**63 - 1, self, "seed", prefix="runner.")
        require_between(0, 2**62, self, "first_episode", prefix="runner.")
        require_at_least(1, self, "replan_steps", "max_episode_steps", prefix="runner.")
        require_positive(self, "hang_timeout", prefix="runner.")
        require_between(1, MAX_GROUPS, self, "groups", prefix="runner.")


@dataclass
class RecorderConfig:
    """What is saved of episodes besides their results."""

    episode_freq: int | None = None
    """Record one episode in this many. By default none, or all if a flag below needs some."""
    record_video: bool = False
    """Film recorded episodes, one mp4 for each image. Needs the video extra."""
    video_fps: float = 30
    """Frames a second. There is a frame for each env step."""
    record_full_rollout: bool = False
    """Film all of a process's envs in one tiled video. Needs the video extra."""
    record_trajectory: bool = False
    """Save every observation, action and reward of recorded episodes."""
    failures_only: bool = False
    """Keep a recorded episode only if it was not a success."""
    thread0_only: bool = True
    """Only process 0 records."""
    record_obs_stats: bool = True
    """Describe the first and last observations of recorded episodes in obs_stats.jsonl."""
    record_episode_metrics: bool = True
    """List recorded episodes in episode_metrics.jsonl."""
    metric_window: int = 100
    """Latest episodes in the means of a process's own summary."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "episode_freq", prefix="recorder.")
        require_at_least(1, self, "metric_window", prefix="recorder.")
        require_between(0.01, 1000, self, "video_fps", prefix="recorder.")
        if self.episode_freq == 0 and (flags := self._need_episodes()):
            raise PlugRLError(f"--recorder.{flags[0]} needs a --recorder.episode-freq of 1 or more")

    def _need_episodes(self) -> list[str]:
        asked = {
            "record-video": self.record_video and not self.record_full_rollout,
            "record-trajectory": self.record_trajectory,
            "failures-only": self.failures_only,
        }
        return [flag for flag, is_set in asked.items() if is_set]

    @property
    def frequency(self) -> int:
        return int(bool(self._need_episodes())) if self.episode_freq is None else self.episode_freq

    @property
    def films(self) -> bool:
        return self.record_video or self.record_full_rollout

    def covers(self, process_id: int) -> bool:
        return process_id == 0 or not self.thread0_only


@dataclass
class OpenPiConfig:
    """What is sent to a server that turns out to speak openpi's protocol."""

    preset: Literal["libero", "flat"] | None = None
    """LIBERO's keys and 5 actions a chunk, as for libero-v1, or else each part by its own name."""
    keys: tuple[str, ...] = ()
    """Other keys, such as observation/image=images.base state=states.a+states.b prompt=text"""

    def __post_init__(self) -> None:
        for pair in self.keys:
            if not all(pair.partition("=")):
                raise PlugRLError(
                    f"--openpi.keys takes KEY=SOURCE, such as prompt=text, not {pair!r}"
                )

    def mapping(self) -> dict[str, str]:
        return dict(pair.partition("=")[::2] for pair in self.keys)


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
    render_gpus: tuple[int, ...] = ()
    """GPUs to render on, such as 0 1. The workers take them in turn."""
    ray_address: str | None = None
    """Place the workers on a Ray cluster: its head's HOST:PORT, auto, or local to start one."""
    ray_cpus: float = 1
    """CPUs that Ray sets aside for each worker."""
    ray_gpus: float = 0
    """GPUs that Ray sets aside for each worker to render on, such as 0.25."""
    ray_timeout: float = 300
    """Seconds that a worker waits for room on the cluster while no other is stepping."""
    runner: RunnerConfig = field(default_factory=RunnerConfig)
    recorder: RecorderConfig = field(default_factory=RecorderConfig)

    def __post_init__(self) -> None:
        require_between(1, MAX_ENVS, self, "num_envs")
        require_at_least(1, self, "num_procs")
        require_positive(self, "connect_timeout")
        if self.runner.start_method == "inline" and self.num_procs > 1:
            raise PlugRLError("--runner.start-method inline runs one worker; leave out --num-procs")
        if min(self.render_gpus, default=0) < 0:
            raise PlugRLError("--render-gpus takes the numbers of GPUs, from 0")
        if self.ray_address is not None:
            self._check_ray(self.ray_address)
        for name in "ray_cpus", "ray_gpus", "ray_timeout":
            if self.ray_address is None and getattr(self, name) != getattr(WorkerOptions, name):
                raise PlugRLError(f"--{name.replace('_', '-')} needs --ray-address")

    def _check_ray(self, address: str) -> None:
        if not re.fullmatch(rf"{LOCAL_CLUSTER}|auto|[^/\s]+:\d+", address):
            raise PlugRLError(f"--ray-address takes HOST:PORT, auto or local, not {address!r}")
        require_between(0.001, 10**4, self, "ray_cpus")
        require_positive(self, "ray_timeout")
        if self.ray_gpus:
            require_between(0.001, 10**4, self, "ray_gpus")
        for flag, amount in ("--ray-cpus", self.ray_cpus), ("--ray-gpus", self.ray_gpus):
            if amount > 1 and amount % 1:
                raise PlugRLError(f"Above 1, {flag} must be a whole number, not {amount}")
        if self.render_gpus:
            raise PlugRLError("Ray chooses the GPUs; give --ray-gpus in place of --render-gpus")
        if self.runner.start_method == "inline":
            raise PlugRLError("Choose one of --ray-address and --runner.start-method inline")
        if reason := missing_extra("ray", ["ray"]):
            raise PlugRLError(f"--ray-address needs Ray: {reason}")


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
class ClientConfig(OutputOptions, PeerOptions, PlanOptions, Generic[EnvConfig]):
    """Run envs against a policy server, and record their episodes under runs/."""

    server_host: str = "127.0.0.1"
    """A name, an IP address, or a ws:// or wss:// URL."""
    server_port: int = 8000
    """Used unless the host is a URL with a port of its own."""
    tls_ca: Path | None = None
    """For wss://, trust this PEM file of certificates in place of the system's."""
    reconnect_on_server_stop: bool = False
    """When the server's run ends, wait for another instead of exiting."""
    openpi: OpenPiConfig = field(default_factory=OpenPiConfig)
    env: EnvConfig

    def __post_init__(self) -> None:
        PeerOptions.__post_init__(self)
        PlanOptions.__post_init__(self)
        if self.tls_ca and not self.server_host.startswith("wss://"):
            raise PlugRLError("--tls-ca needs a --server-host that starts with wss://")
        require_between(1, 65535, self, "server_port")

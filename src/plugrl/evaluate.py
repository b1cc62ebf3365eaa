"""`plugrl eval`."""

import dataclasses
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

import msgspec

from plugrl.pair import run_pair, share_of
from plugrl_env_client import catalog
from plugrl_env_client.config import ClientConfig, EnvConfig, PlanOptions, RunnerConfig
from plugrl_env_client.utils.registration import FAMILIES, Family
from plugrl_protocol.common.command import HELP, UsageError, parse, specialized
from plugrl_protocol.common.console import show
from plugrl_protocol.common.json_files import read_json
from plugrl_protocol.common.plugins import import_file
from plugrl_protocol.common.processes import usable_cores
from plugrl_protocol.common.run_folder import RUNS, OutputOptions
from plugrl_protocol.errors import PlugRLError
from plugrl_server import checkpoints
from plugrl_server.algorithm.configs import EvalConfig
from plugrl_server.config import ServerConfig
from plugrl_server.device import require_jax
from plugrl_server.policy.base import Policy
from plugrl_server.policy.configs import Device, NetworkConfig, Occasion, PolicyConfig
from plugrl_server.registry import POLICIES, plugin_file
from plugrl_server.serving.options import Limits

ABOUT = "Score a run's latest checkpoint on the env that it was trained on."
_USAGE = "plugrl eval <run-folder>"
_EPISODES, _MOST_ENVS = 100, 32


@dataclass
class ActingOptions:
    """How the policy acts."""

    deterministic: bool = False
    """Take the most likely action instead of sampling."""
    device: Device = "auto"
    """Where the policy runs. `auto` takes the GPU if there is one."""
    plugin: Path | None = None
    """The FILE.py that registers the checkpoint's policy, if that is your own."""


@dataclass
class SavedPolicy(NetworkConfig):
    plugin: Path | None = None

    def start(self, occasion: Occasion) -> Policy:
        assert occasion.saved is not None
        if self.plugin:
            import_file(self.plugin.expanduser().resolve(), "policy")
        if (name := occasion.saved.policy.name) not in POLICIES.entries:
            raise PlugRLError(
                f"{occasion.saved.path} holds a {name}; name its file with --policy.plugin FILE.py"
            )
        return super().start(occasion)


@dataclass(kw_only=True)
class EvalFlags(OutputOptions, PlanOptions, Limits, Generic[EnvConfig]):
    seed: int | None = None
    """The same as --runner.seed."""
    policy: ActingOptions = field(default_factory=ActingOptions)
    env: EnvConfig


def eval_command(run: Path, policy: PolicyConfig) -> str:
    """What scores a run that has trained `policy`."""
    flags = ["--policy.plugin", str(plugin)] if (plugin := plugin_file(policy)) else []
    return shlex.join(["plugrl", "eval", str(run), *flags])


def evaluate(args: Sequence[str]) -> None:
    if args and args[0] in HELP:
        print(f"usage: {_USAGE} [flags]\n\n{ABOUT}\n\nAdd --help after a run folder for the flags.")
        sys.exit(0)
    if not args or args[0].startswith("-"):
        raise UsageError(f"The run folder comes first: {_USAGE} [flags]")
    folder = Path(args[0])
    checkpoint = checkpoints.find(folder)
    run = folder.resolve().parent.parent if checkpoint.path == folder else folder.resolve()
    if checkpoint.path == folder and folder.name == checkpoints.BEST:
        run = folder.parent.resolve()
    family, default = _as_trained(run)
    schema = specialized(EvalFlags, default.env)
    config = parse(schema, args[1:], _USAGE, default=default, description=ABOUT)
    if (RUNS / config.name_run(f"eval-{run.name}")).resolve() == run:
        raise PlugRLError("--exp-name names the run itself; the scores need a folder of their own")
    if config.num_episodes is None and config.total_episodes is None:
        # Whole worlds, where rows share one: in a partial one, the rest would not be steered.
        unit = config.num_envs * config.num_procs if family.env_class.rows_interact else 1
        config.total_episodes = math.ceil(_EPISODES / unit) * unit
    if config.num_episodes and not any(x.replace("_", "-").startswith("--num-procs") for x in args):
        config.num_procs = 1  # The count is for each process, and the user asked for no others.
    if config.seed is not None:
        config.runner = dataclasses.replace(config.runner, seed=config.seed)
    if not family.env_class.rows_interact:
        config.num_envs = min(config.num_envs, config.episodes_of(0))

    policy = SavedPolicy(**vars(config.policy))
    require_jax(policy)
    server = ServerConfig(
        exp_name=config.exp_name,
        # Its files stay until the client has agreed that this is the same evaluation.
        overwrite=config.overwrite or config.resume,
        log_level=config.log_level,
        port=0,
        **{limit.name: getattr(config, limit.name) for limit in dataclasses.fields(Limits)},
        show_progress_bar=False,
        show_metric_table=False,
        policy=policy,
        algo=EvalConfig(policy_checkpoint_path=checkpoint.path),
    )
    run_pair(server, family, share_of(ClientConfig, config))


def _as_trained(run: Path) -> tuple[Family, EvalFlags[Any]]:
    file = run / "client_config.json"
    if not file.exists():
        raise PlugRLError(
            f"{file} is missing, so the env is unknown; serve the checkpoint with "
            "`plugrl-run-server <policy> eval` and run a client against it"
        )
    saved = read_json(file)
    try:
        family, settings = _family(saved, run), saved["settings"]
        catalog.require_installed(family)
        env: Any = msgspec.convert(settings["env"], family.config_class, dec_hook=lambda t, x: t(x))
        env.max_episode_steps = settings["runner"]["max_episode_steps"] or env.max_episode_steps
        kept = ("replan_steps", "use_env_lock", "pass_proc_id", "start_method", "hang_timeout")
        runner = RunnerConfig(**{k: v for k, v in settings["runner"].items() if k in kept})
        sizes = {name: settings[name] for name in ("num_envs", "num_procs")}
        if settings.get("ray_address"):  # A cluster's count could swamp this machine.
            sizes["num_procs"] = min(sizes["num_procs"], usable_cores())
        if not family.env_class.rows_interact:
            sizes["num_envs"] = min(sizes["num_envs"], _MOST_ENVS)
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise PlugRLError(
            f"{file} does not describe an env that can be built: {error!r}"
        ) from error
    return family, EvalFlags(env=env, runner=runner, **sizes)


def _family(saved: dict[str, Any], run: Path) -> Family:
    env_id, file = saved["env_id"], saved["env_file"]
    if env_id.lower() in FAMILIES or file is None or not Path(file).is_file():
        return catalog.find_family(env_id)
    # A run folder may come from someone else, and must not be able to bring code along.
    if Path(file).resolve().is_relative_to(run):
        raise PlugRLError(f"{run} names a file of its own as its env, {file}, which is not run")
    show(f"Loading {env_id} from {file}")
    return catalog.find_family(f"{file}:{env_id}")

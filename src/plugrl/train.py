"""`plugrl train`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import tyro

from plugrl.evaluate import eval_command
from plugrl.pair import run_pair, share_of
from plugrl.presets import preset_for
from plugrl_env_client.cli import choose_family
from plugrl_env_client.config import ClientConfig, EnvConfig, RunnerConfig, WorkerOptions
from plugrl_protocol.common.command import HELP, UsageError, parse, specialized
from plugrl_protocol.common.console import show
from plugrl_protocol.common.run_folder import RUNS, OutputOptions
from plugrl_protocol.errors import PlugRLError, unknown_name
from plugrl_server.cli import choose, split_words
from plugrl_server.config import AlgorithmT, PolicyT, ServerConfig, ServingOptions
from plugrl_server.device import require_jax
from plugrl_server.registry import ALGORITHMS
from plugrl_server.serving.options import Limits

ABOUT = "Train a policy on an env, with a server here and workers here or on a Ray cluster."


@dataclass(kw_only=True)
class TrainConfig(
    OutputOptions, Limits, ServingOptions, WorkerOptions, Generic[EnvConfig, PolicyT, AlgorithmT]
):
    env: EnvConfig
    policy: PolicyT
    algo: AlgorithmT

    def __post_init__(self) -> None:
        Limits.__post_init__(self)
        ServingOptions.__post_init__(self)
        WorkerOptions.__post_init__(self)
        if self.mini_infer_batch_size is not None:
            raise PlugRLError(
                "--mini-infer-batch-size has no use here: to repeat exactly, `plugrl train` "
                "runs the policy on each group of envs alone"
            )


def train(args: Sequence[str]) -> None:
    family = choose_family(args, "plugrl train <env-id> [<algorithm> [<variant>]]", ABOUT)
    words, flags = split_words(args[1:])
    has_variant = words[1:] not in ([], ["default"])
    chosen = choose(ALGORITHMS, words or ["ppo"])
    names = ALGORITHMS.names(lambda x: x.trains)
    about = f"{ABOUT} After the env id, name an algorithm: {names}, or a FILE.py of your own."
    if not chosen.trains:
        raise unknown_name("training algorithm", chosen.name, names.split(", "))
    if chosen.assigns and family.env_class.rows_interact:
        others = ALGORITHMS.names(lambda x: x.trains and not x.assigns)
        raise PlugRLError(
            f"{chosen.name} needs envs that do not interact; {family.uid} takes {others}"
        )

    def read(flags: Sequence[str], env: Any) -> TrainConfig[Any, Any, Any]:
        preset = preset_for(chosen.name, family.uid, env)
        sizes: dict[str, Any] = {"num_envs": preset.num_envs, "num_procs": preset.num_procs}
        sizes["runner"] = RunnerConfig(groups=preset.groups)
        policy = chosen.policy_class(**preset.policy)
        algo = chosen if has_variant else replace(chosen, **preset.algo)
        default = TrainConfig(env=env, policy=policy, algo=algo, **sizes)
        schema = specialized(TrainConfig, family.config_class, policy, algo)
        prog = f"plugrl train {family.uid}"
        return parse(schema, flags, prog, default=default, description=about)

    # The defaults depend on the task, which is itself a flag.
    env = tyro.MISSING_NONPROP
    with contextlib.suppress(UsageError):  # The second reading says what is wrong.
        env = read([flag for flag in flags if flag not in HELP], env).env
    config = read(flags, env)
    require_jax(config.policy)

    name = config.name_run(f"{getattr(config.env, 'name', family.uid)}-{config.algo.name}")
    runner = config.runner
    if runner.seed is None and not (config.resume and config.seed is None):
        runner = replace(runner, seed=config.seed or 0)
    server = share_of(ServerConfig, config, port=0)
    run_pair(server, family, share_of(ClientConfig, config, runner=runner))
    show(f"The run is in {RUNS / name}. Score it with: {eval_command(RUNS / name, config.policy)}")

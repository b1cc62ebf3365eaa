import shutil

import pytest
from support import PLUGINS

# As on a base install: none of these can be found or imported.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("jax optax safetensors tensorboardX numba mujoco".split()))
"""


@pytest.fixture
def base_install(shell):
    (shell.folder / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    return {"PYTHONPATH": str(shell.folder)}


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("clasic-v1", "Unknown env id 'clasic-v1'. Did you mean classic-v1?"),
        ("", "The env id comes first"),
        ("classic-v1 --env.name Cartpole", "CartPole-v1"),
        ("probe-v1 --num-env 3", "--num-envs"),
        ("probe-v1 --num-envs x", "--num-envs"),
        ("probe-v1 --num-envs 0", "--num-envs must be from 1"),
        ("probe-v1 --env.max-episode-steps 0", "max-episode-steps must be at least 1"),
        ("probe-v1 --num-episodes 1 --total-episodes 1", "Choose one of"),
        ("probe-v1 --resume", "--exp-name"),
        ("probe-v1 --resume --exp-name none", "Nothing to resume"),
        ("probe-v1 --server-host http://x", "--server-host"),
        ("probe-v1 --server-host a..b", "--server-host"),
    ],
)
def test_a_mistake_gets_one_line(shell, args, problem):
    assert problem in shell.start(f"plugrl-run-env-client {args}").error()


def test_the_base_install_runs_the_dummies_and_names_what_it_lacks(shell, base_install):
    port = shell.server("dummy-policy default dummy default", **base_install).port
    client = shell.client(port, "dummy-v1 --num-episodes 3 --exp-name a", **base_install).wait()
    assert len(shell.episodes("a")) == 3 and "Skip" not in client.err
    listing = shell.run("plugrl-run-env-client --help", **base_install).out
    assert "[not installed: uv sync --extra mujoco]" in listing
    error = shell.client(port, "classic-v1", **base_install).error()
    assert "Skip loading env module" in error and "uv sync --extra classic" in error
    for command in ("plugrl-run-server gaussian-policy ppo", "plugrl train probe-v1"):
        assert "uv sync --extra server" in shell.start(command, **base_install).error()


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("plugrl-run-env-client mujoco-v1", "--env.name"),
        ("plugrl-run-server gaussian-policy default ppo default", "--algo.gae-lambda"),
        ("plugrl-run-server", "categorical-policy"),
        ("plugrl train classic-v1", "--algo.gamma"),
        ("plugrl eval", "<run-folder>"),
    ],
)
def test_help_needs_no_jax_and_no_simulator(shell, base_install, command, flag):
    assert flag in shell.run(f"{command} --help", **base_install).out


def test_a_broken_plugin_leaves_the_others_alone(shell, dummy_port):
    shutil.copytree(PLUGINS, plugins := shell.folder / "plugins")
    (plugins / "sample_envs.py").write_text("import no_such_simulator")
    client = shell.client(dummy_port, "probe-v1", PYTHONPATH=str(plugins)).wait()
    assert "Skip loading env module sample_envs: ModuleNotFoundError" in client.err


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--env.fault raise", "ZeroDivisionError: the env's own fault"),
        ("--env.fault raise --num-procs 2", "ZeroDivisionError: the env's own fault"),
        ("--env.fault die --num-procs 2 --runner.pass-proc-id", "was killed by SIGKILL"),
        ("--env.fault nan --num-procs 2", "rewards must be finite"),
    ],
)
def test_a_failing_env_ends_the_run(shell, dummy_port, flags, problem):
    assert problem in shell.client(dummy_port, f"whole-v1 {flags}").wait(1).err

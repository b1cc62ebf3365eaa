"""`plugrl.rollout` and `plugrl.load_policy`."""

import concurrent.futures
import logging
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from snippets import python_in
from support import until

import plugrl
from plugrl_protocol.common.console import PACKAGES
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.observation import Observation


@pytest.fixture(autouse=True)
def in_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for logger in map(logging.getLogger, PACKAGES):  # A run routes them to the console.
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, name, getattr(logger, name))


def test_a_rollout_returns_what_the_command_writes(shell, dummy_port, capsys):
    flags = "--env.img-width 8 --env.terminated-prob 0.2 --runner.seed 3 --total-episodes 7"
    command = shell.client(dummy_port, f"dummy-v1 {flags} --exp-name command")
    same = {"env": {"img_width": 8, "terminated_prob": 0.2}, "runner": {"seed": 3}}
    same |= {"total_episodes": 7, "server_port": dummy_port}
    first = plugrl.rollout("dummy-v1", **same, num_envs=3, exp_name="api")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        second = pool.submit(plugrl.rollout, "dummy-v1", **same, num_procs=2).result()
    command.wait()
    for result in (first, second):
        played = [(row["episode"], row["return"]) for row in result.episodes]
        assert played == shell.episodes("command", "episode", "return")
        assert result.summary["mean_return"] == pytest.approx(np.mean(played, 0)[1])
    assert first.folder == shell.path("api").resolve() and "7 episodes" in repr(first)
    assert capsys.readouterr() == ("", "")

    with pytest.raises(PlugRLError, match="already has results"):
        plugrl.rollout("dummy-v1", **same, exp_name="api")
    again = plugrl.rollout("dummy-v1", **same, exp_name="api", resume=True)
    assert again.episodes == first.episodes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_id": "probe-v2"}, "Did you mean probe-v1"),
        ({"num_env": 2}, "Unknown argument 'num_env'. Did you mean num_envs"),
        ({"env": {"action_dims": 2}}, "Unknown env setting.*Did you mean action_dim"),
        ({"runner": {"replan_steps": 0}}, "replan-steps must be at least 1"),
    ],
)
def test_a_wrong_argument_is_named(dummy_port, tmp_path, arguments, message):
    with pytest.raises(PlugRLError, match=message):
        plugrl.rollout(**{"env_id": "probe-v1", "server_port": dummy_port} | arguments)
    assert not (tmp_path / "runs").exists()


NOTEBOOK = """
import json, sys, plugrl
from plugrl_env_client.envs.probe_env import ProbeEnv
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_env_client.envs.probe_env import ProbeConfig

register_env_config("cell-v1")(ProbeConfig)
register_env("cell-v1")(type("Cell", (ProbeEnv,), {"__module__": "__main__"}))
flags = {"server_port": int(sys.argv[1]), "exp_name": "cell"}
try:
    plugrl.rollout("cell-v1", num_episodes=10**9, **flags)
except KeyboardInterrupt:
    count = json.load(open("runs/cell/summary.json"))["episodes"] + 5
    result = plugrl.rollout("cell-v1", num_episodes=count, resume=True, **flags)
    assert [row["episode"] for row in result.episodes] == list(range(count))
    print("resumed", "jax" in sys.modules)
"""


def test_a_notebooks_env_is_interrupted_and_resumed_without_jax(shell, dummy_port):
    (shell.folder / "cell.py").write_text(NOTEBOOK)
    notebook = shell.start(f"python cell.py {dummy_port}")
    until(lambda: shell.has_rows("cell/episodes.jsonl") or notebook.popen.poll())
    notebook.popen.send_signal(signal.SIGINT)
    assert notebook.wait().out == "resumed False\n"


@pytest.mark.slow
def test_a_loaded_checkpoint_acts_as_its_server_and_the_docs_run(shell):
    shell.run("plugrl train classic-v1 --algo.global-steps 40960 --exp-name cartpole")
    (shell.folder / "mine.py").write_text(
        "import plugrl\nact = plugrl.load_policy('runs/cartpole')"
    )
    servers = [
        shell.server("categorical-policy eval --algo.policy-checkpoint-path runs/cartpole"),
        shell.server("python-policy eval --policy.target mine.py:act"),
    ]
    scores, balances = python_in("python.md")
    script = scores.replace("8000", str(servers[0].port)) + balances
    (shell.folder / "docs.py").write_text(script)
    lines = shell.run("python docs.py").out.splitlines()
    assert float(lines[0].split()[0]) > 100 and float(lines[-1]) > 150

    flags = {"runner": {"seed": 0}, "num_envs": 5, "total_episodes": 20}
    for server in servers:
        result = plugrl.rollout("classic-v1", server_port=server.port, **flags)
        assert lines[0].endswith(str([row["length"] for row in result.episodes]))


@pytest.fixture
def checkpoint(tmp_path):
    """Of an untrained policy that sees an image and two states."""
    from plugrl_protocol.spaces import ActionSpace
    from plugrl_server import checkpoints, trees
    from plugrl_server.policy.base import Inputs
    from plugrl_server.policy.spec import PolicySpec

    inputs = Inputs({"a": 2, "b": 1}, {"cam": (36, 36, 3)})
    spec = PolicySpec("gaussian-policy", inputs, ActionSpace((2,), (0, 0), (3, 3)), (8,), 4)
    weights = trees.to_bytes(spec.kind.network(spec).init(0))
    checkpoints.Checkpoint("ppo", spec, 1, 1, 1).save(tmp_path, {checkpoints.MODEL: weights})
    return tmp_path / "1"


@pytest.mark.slow
def test_a_loaded_policy_takes_each_form_of_batch_and_refuses_misfits(checkpoint):
    rng = np.random.default_rng(0)
    images = {"cam": rng.integers(256, size=(3, 36, 36, 3), dtype=np.uint8)}
    states, seeds = {"b": [1, 2, 3], "a": rng.normal(size=(3, 2))}, np.array([5, 6, 7])
    flat, policy = images | states, plugrl.load_policy(checkpoint)
    actions = policy(flat, seeds)
    assert actions.shape == (3, 4, 2) and 0 <= actions.min() < actions.max() <= 3
    nested = {"images": images, "states": states, "text": ["x"] * 3}
    for form in (nested, Observation(images, {k: np.array(x) for k, x in states.items()})):
        np.testing.assert_array_equal(policy(form, seeds), actions)
    last = policy({key: x[2:] for key, x in flat.items()}, seeds[2:])
    np.testing.assert_allclose(last, actions[2:], atol=1e-5)

    first = policy(flat)
    assert (first != policy(flat)).any()
    np.testing.assert_array_equal(plugrl.load_policy(str(checkpoint.parent))(flat), first)
    steady = plugrl.load_policy(checkpoint, deterministic=True)
    np.testing.assert_array_equal(steady(flat), steady(flat))

    for arguments, message in [
        ([states["a"]], "takes a batch, with state 'a' of 2 numbers"),
        ([states], "does not fit"),
        ([flat | {"b": [1, 2]}], r"the same rows, at least 1, not \[2, 3\]"),
        ([{key: x[:0] for key, x in flat.items()}], "at least 1"),
        ([flat | {"cam": images["cam"] / 255}], "uint8"),
        ([flat | {"b": [1, 2, np.nan]}], "not finite"),
        ([flat, seeds[:2]], "each of the 3 rows"),
    ]:
        with pytest.raises(PlugRLError, match=message):
            policy(*arguments)
    with pytest.raises(PlugRLError, match="is not a folder"):
        plugrl.load_policy("runs/absent")


def test_a_loaded_policy_reserves_no_gpu_memory(monkeypatch):
    monkeypatch.setenv(name := "XLA_PYTHON_CLIENT_PREALLOCATE", "")  # Which JAX takes for unset.
    plugrl.load_policy(Path(__file__).parents[1] / "formats/format-1")
    assert os.environ[name] == "false"

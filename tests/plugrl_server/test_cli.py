import pytest
from support import until


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("", "Name the policy"),
        ("gausian-policy ppo", "Did you mean gaussian-policy?"),
        ("gaussian-policy ppoo", "Unknown algorithm 'ppoo'"),
        ("gaussian-policy big ppo", "Unknown gaussian-policy variant 'big'"),
        ("pi0-policy default ppo default", "not offered"),
        ("dummy-policy ppo", "ppo cannot train dummy-policy"),
        ("gaussian-policy sac", "sac takes sac-policy, and gaussian-policy goes with"),
        ("fpo-policy dppo", "fpo. Serve such a model with python-policy"),
        ("fpo-policy fpo finetune", "give --algo.policy-checkpoint-path"),
        ("gaussian-policy ppo --policy.deterministic", "leave out --policy.deterministic"),
        ("gaussian-policy ppo --algo.gamma 2", "--algo.gamma must be from 0 to 1"),
        ("gaussian-policy eval --algo.policy-checkpoint-path nowhere", "nowhere is not a folder"),
        ("gaussian-policy eval --algo.policy-checkpoint-path .", "has no checkpoint"),
        ("dummy-policy dummy --host 0.0.0.0", "PLUGRL_API_KEY"),
    ],
)
def test_a_mistake_gets_one_line(shell, args, problem):
    assert problem in shell.server(args).error()


def test_a_port_in_use(shell, dummy_port):
    assert "port is in use" in shell.server(port=dummy_port).error()
    assert not shell.path("").exists()


def test_asking_for_a_gpu_where_there_is_none(shell):
    server = shell.server("gaussian-policy ppo --policy.device cuda", JAX_PLATFORMS="cpu")
    assert "cannot use a GPU" in server.error()


def test_a_policy_that_does_not_fit_is_refused_and_the_server_stays(shell):
    line = "gaussian-policy default ppo default --policy.obs-dim 4 --policy.action-dim 3"
    port = shell.server(line).port
    assert "one of 2 discrete actions" in shell.client(port, "classic-v1").error()
    assert "--policy.action-dim 3" in shell.client(port, "probe-v1 --env.action-dim 2").error()
    assert "--policy.obs-dim 4" in shell.client(port, "dummy-v1 --env.action-dim 3").error()
    shell.client(port, "probe-v1 --num-episodes 2").wait()
    assert "it takes state 'a' of 3" in shell.client(port, "dummy-v1 --env.action-dim 3").error()


def test_the_other_kind_of_policy_is_named(shell):
    server = shell.server("gaussian-policy eval")
    assert "with categorical-policy" in shell.client(server.port, "luck-v1").error()
    assert "freshly initialised" in server.err


@pytest.mark.slow
def test_the_original_plugrls_server_lines_run(shell):
    pytest.importorskip("mujoco")
    hopper = "mujoco-v1 --env.name Hopper-v5 --num-envs 16"
    lines = {
        "dummy": "dummy-policy default dummy default",
        "ppo": "gaussian-policy default ppo default --policy.obs-dim 11 --policy.action-dim 3",
        "fpo": "fpo-policy default fpo default --policy.device cpu --algo.global-steps 500000 "
        "--algo.buffer-size 4096",
        "dppo": "dppo-policy hopper dppo hopper --algo.buffer-size 1024 --algo.batch-size 512 "
        "--algo.train-itrs 100",
    }
    for name, line in lines.items():
        server = shell.server(f"{line} --exp-name {name}")
        client = shell.client(server.port, hopper)
        until(lambda name=name: shell.has_rows(f"{name}/metrics.jsonl"))
        client.popen.terminate()
        server.stop()
        first = shell.rows(f"{name}/metrics.jsonl")[0]
        assert first["rollout/reward"] > 0 and ("losses/policy_loss" in first) == (name != "dummy")

    start = f"--algo.policy-checkpoint-path {next(shell.path('fpo/checkpoints').iterdir())}"
    server = shell.server(f"fpo-policy default eval default {start} --algo.num-episodes 5")
    shell.client(server.port, hopper).wait()
    assert "Served 5 episodes" in server.wait().out


@pytest.mark.slow
def test_writing_for_tensorboard_does_not_import_pytorch(shell):
    (shell.folder / "torch.py").write_text("open('imported', 'w')\nTensor = object")
    server = shell.server(
        "dummy-policy eval --algo.num-episodes 1 --exp-name a", PYTHONPATH=str(shell.folder)
    )
    shell.client(server.port, "probe-v1").wait()
    server.wait()
    assert list(shell.path("a/tensorboard").iterdir()) and not (shell.folder / "imported").exists()

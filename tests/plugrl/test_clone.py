import contextlib
import json
import shutil

import numpy as np
import pytest
from support import PLUGINS, Shell

from plugrl.clone import clone
from plugrl.trajectories import Trajectories
from plugrl_protocol.errors import PlugRLError
from plugrl_server import checkpoints

GOAL = PLUGINS / "goal_env.py"
SMALL = "--algo.global-steps 600 --algo.learning-rate 0.01 --policy.hidden-dims 32"


def record(shell, teacher, flags=""):
    port = shell.server(f"python-policy eval --policy.target {GOAL}:{teacher}").port
    plan = f"--num-episodes 30 --runner.seed 0 --recorder.record-trajectory --exp-name {teacher}"
    shell.client(port, f"{GOAL} {plan} {flags}").wait()
    return shell.path(teacher)


@pytest.fixture(scope="module")
def timid(tmp_path_factory):
    with contextlib.closing(Shell(tmp_path_factory.mktemp("teacher"))) as shell:
        return record(shell, "timid", "--runner.replan-steps 2")


def score(shell, name):
    shell.run(f"plugrl eval runs/{name} --seed 1 --exp-name scores")
    return shell.json("scores/summary.json")["mean_return"]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "horizon"), [("fpo", 1), ("dppo", 4)])
def test_a_clone_matches_its_teacher_and_is_then_improved(shell, timid, algorithm, horizon):
    chunks = f"--policy.action-horizon {horizon}"
    shell.run(f"plugrl clone {algorithm}-policy {timid} {SMALL} {chunks} --exp-name clone")
    assert score(shell, "clone") == pytest.approx(3, abs=0.5)
    assert shell.json("scores/client_config.json")["settings"]["runner"]["replan_steps"] is None

    start = "--algo.policy-checkpoint-path runs/clone --algo.critic-warmup-steps 1024"
    sizes = "--num-envs 64 --algo.buffer-size 512 --algo.train-itrs 20 --algo.learning-rate 1e-3"
    shell.run(f"plugrl train {GOAL} {algorithm} finetune {start} {sizes} --exp-name tuned")
    returns = [row["rollout/reward"] for row in shell.rows("tuned/metrics.jsonl")]
    assert returns[:3] == pytest.approx([3] * 3, abs=0.4)
    assert returns[-1] > 3.5


@pytest.mark.slow
def test_gaussian_and_categorical_clones(shell, timid):
    shell.run(f"plugrl clone gaussian-policy {timid} {timid} {SMALL} --exp-name gaussian")
    assert score(shell, "gaussian") == pytest.approx(3, abs=0.3)
    shutil.rmtree(shell.path("scores"))
    exact = record(shell, "exact", "--env.discrete")
    shell.run(f"plugrl clone categorical-policy {exact} {SMALL} --exp-name categorical")
    assert score(shell, "categorical") > 5.9


def test_each_observation_is_paired_with_the_chunk_that_followed_it(timid, tmp_path):
    trajectories, times = Trajectories([timid]), np.arange(4.0)[:, None]
    trajectories.files.insert(0, file := tmp_path / "trajectory.npz")
    np.savez(file, **{"states/goal": times, "actions": times[:3] + 0.5})
    data = trajectories.read(trajectories.env.inputs, horizon=2)
    assert data.inputs["state"][:3, 0].tolist() == [0, 1, 2]
    assert data.actions[:3, :, 0].tolist() == [[0.5, 1.5], [1.5, 2.5], [2.5, 2.5]]
    assert data.ran.sum(1).tolist() == [2, 2, 1] + [2, 2, 2, 2, 2, 1] * 30


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("fpo-policy", "Name a policy and then the runs"),
        ("sac-policy runs/timid", "cannot be cloned; use gaussian-policy, categorical-policy"),
        ("fpo-policy nowhere", "nowhere is not a folder"),
        ("fpo-policy runs/timid runs", "runs has no trajectories"),
        ("fpo-policy runs/timid --algo.batch-size 0", "--algo.batch-size must be"),
        ("fpo-policy runs/timid --resume", "as --algo.policy-checkpoint-path"),
        ("fpo-policy runs/timid --policy.deterministic", "leave out --policy.deterministic"),
        ("fpo-policy elsewhere --exp-name timid --overwrite", "another --exp-name"),
    ],
)
def test_a_mistake_is_named(timid, monkeypatch, args, problem):
    monkeypatch.chdir(timid.parent.parent)
    with pytest.raises(PlugRLError, match=problem):
        clone(args.split())


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"actions": np.full((6, 1), np.nan)}, "it has the action nan"),
        ({"actions": np.zeros((6, 2))}, r"its actions have shape \(6, 2\)"),
        ({"actions": np.zeros((5, 1))}, "its 5 actions need 6 observations"),
        ({"actions": np.full((6, 1), None)}, "is damaged"),
        ({"states/goal": np.zeros((7, 2))}, "but got state 'goal' of 2 numbers"),
        ({"states/goal": np.full((7, 1), np.inf)}, "is not finite"),
        (None, "is damaged"),
    ],
)
def test_a_bad_trajectory_is_named(timid, tmp_path, change, problem):
    trajectories = Trajectories([timid])
    trajectories.files.append(file := tmp_path / "trajectory.npz")
    file.write_bytes(trajectories.files[0].read_bytes()[:200])
    if change:
        with np.load(trajectories.files[0]) as sound:
            np.savez(file, **dict(sound) | change)
    with pytest.raises(PlugRLError, match=f"{file}.*{problem}"):
        trajectories.read(trajectories.env.inputs, horizon=1)


def test_runs_must_agree_on_their_actions(timid, tmp_path):
    (tmp_path / "rollout").symlink_to(timid / "rollout")
    config = json.loads((timid / "client_config.json").read_text())
    for changes, runs, problem in [
        ({"high": [5]}, [timid, tmp_path], r"in \[0, 5\], but .* in \[0, 4\]"),
        ({"discrete": True}, [tmp_path], "it has the action .* takes integer actions"),
        ({"shape": None}, [tmp_path], "does not describe the env"),
    ]:
        changed = config | {"action_space": config["action_space"] | changes}
        (tmp_path / "client_config.json").write_text(json.dumps(changed))
        with pytest.raises(PlugRLError, match=problem):
            Trajectories(runs)


@pytest.mark.slow
def test_a_signal_saves_a_long_clone_at_once_in_place_of_another_run(shell, timid):
    shell.path("c").mkdir(parents=True)
    (best := shell.path("c/best")).symlink_to("checkpoints/8")
    flags = "--algo.global-steps 1000000000 --exp-name c --overwrite"
    process = shell.start(f"plugrl clone gaussian-policy {timid} {flags}", JAX_LOG_COMPILES="1")
    process.expect(r"Compiling \S*descend")
    assert "Score it: plugrl eval runs/c" in process.stop().out
    (row,) = shell.rows("c/metrics.jsonl")
    assert checkpoints.find(shell.path("c")).step == row["step"] and not best.is_symlink()


@pytest.mark.slow
def test_four_devices_share_the_minibatches_and_clone_alike(shell, timid):
    def losses(name, **where):
        flags = f"--algo.global-steps 20 --algo.batch-size 30 --exp-name {name}"
        shell.run(f"plugrl clone fpo-policy {timid} {flags}", **where)
        return [row["losses/imitation_loss"] for row in shell.rows(f"{name}/metrics.jsonl")]

    four = "--xla_force_host_platform_device_count=4 --xla_dump_to=compiled"
    shared = losses("four", JAX_PLATFORMS="cpu", XLA_FLAGS=four, JAX_COMPILATION_CACHE_DIR="")
    assert shared == pytest.approx(losses("one"), rel=1e-3)
    compiled = shell.folder.glob("compiled/*descend*after_optimizations.txt")
    assert any("all-reduce" in file.read_text() for file in compiled)

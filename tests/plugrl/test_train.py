import _socket
import contextlib
import os
import shutil
import signal

import pytest
from support import Shell, until

MODEL = "model.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.closing(Shell(tmp_path_factory.mktemp("trained"))) as shell:
        process = shell.run("plugrl train classic-v1")
        yield shell, process, next(shell.path("").iterdir()).name


def test_the_readmes_command_solves_cartpole(trained):
    shell, process, name = trained
    assert f"plugrl eval runs/{name}" in process.out and "100%" in process.err
    assert "warning" not in process.err
    shell.run(f"plugrl eval runs/{name} --exp-name scores")
    summary = shell.json("scores/summary.json")
    assert summary["episodes"] == 100 and summary["mean_return"] >= 475
    assert summary["action_selection"] == "sampled"


def test_both_sides_count_the_same_steps_and_returns(trained):
    shell, _, name = trained
    rows, summary = shell.rows(f"{name}/metrics.jsonl"), shell.json(f"{name}/summary.json")
    assert rows[-1]["step"] == rows[-1]["env_steps"] == summary["env_steps"]
    assert sum(row["rollout/episodes"] for row in rows) == summary["episodes"]
    total = sum(row["rollout/episodes"] * (row["rollout/reward"] or 0) for row in rows)
    assert total / summary["episodes"] == pytest.approx(summary["mean_return"])


@pytest.mark.slow
def test_a_checkpoint_is_checked_against_flags_and_for_damage(trained, shell):
    shutil.copytree(trained[0].path(trained[2]), shell.path("moved"))
    source = "eval --algo.policy-checkpoint-path runs/moved"
    assert "holds a categorical-policy" in shell.server(f"gaussian-policy {source}").error()
    error = shell.server(f"categorical-policy {source} --policy.hidden-dims 8").error()
    assert "--policy.hidden-dims (64, 64)" in error
    assert (
        "a folder of their own"
        in shell.start("plugrl eval runs/moved --exp-name moved --overwrite").error()
    )
    assert "does not fit" in shell.start("plugrl eval runs/moved --env.name Acrobot-v1").error()
    for file in shell.path("moved").rglob(MODEL):
        file.write_bytes(file.read_bytes()[:-4])
    assert f"{MODEL} is damaged" in shell.start("plugrl eval runs/moved").error()


@pytest.mark.parametrize(
    "flags",
    [
        "classic-v1",
        "classic-v1 --num-procs 2",
        pytest.param(
            "classic-v1 --num-procs 2 --num-envs 7 --runner.groups 3 --policy.action-horizon 3",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "whole-v1 --num-procs 2 --num-envs 5 --policy.action-horizon 4", marks=pytest.mark.slow
        ),
    ],
)
def test_the_same_command_gives_the_same_weights(shell, flags):
    line = f"plugrl train {flags} --algo.buffer-size 1000 --algo.train-itrs 6 --seed 5"
    # Side by side, so that each disturbs the other's timing.
    for process in [shell.start(f"{line} --exp-name {name}") for name in "ab"]:
        process.wait()
    first, second = (shell.path(f"{name}/checkpoints/6000/{MODEL}").read_bytes() for name in "ab")
    assert first == second


@pytest.mark.slow
def test_seeds_differ_and_a_run_stops_at_its_exact_step(shell):
    line = "plugrl train probe-v1 ppo --algo.buffer-size 100 --algo.global-steps 250"
    shell.run(f"{line} --exp-name a")
    shell.run(f"{line} --exp-name b --seed 1 --checkpoint-base-dir elsewhere")
    assert [row["step"] for row in shell.rows("a/metrics.jsonl")] == [100, 250]
    other = (shell.folder / f"elsewhere/b/250/{MODEL}").read_bytes()
    assert shell.path(f"a/checkpoints/250/{MODEL}").read_bytes() != other
    assert "elsewhere/b/250" in shell.run("plugrl eval runs/b --num-episodes 1").out
    assert "already has results" in shell.start(f"{line} --exp-name a").error()
    assert "has finished" in shell.start(f"{line} --exp-name a --resume").error()


@pytest.mark.slow
def test_no_failed_or_mistaken_command_costs_files(trained, shell):
    for name in "ab":
        shutil.copytree(trained[0].path(trained[2]), shell.path(name))
    files = [path for path in shell.path("b").rglob("*") if path.is_file() and path.stat().st_size]
    before = {path: path.read_bytes() for path in files}
    assert "another policy" in shell.start("plugrl eval runs/a --exp-name b --resume").error()
    line = "plugrl train luck-v1 --overwrite --exp-name b --algo.train-itrs 1"
    assert "does not fit" in shell.start(f"{line} --algo.policy-checkpoint-path runs/a").error()
    assert {path: path.read_bytes() for path in before} == before

    (notes := shell.folder / "project/b/1/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    shell.run(f"{line} --checkpoint-base-dir project")
    assert notes.read_text() == "mine"


@pytest.mark.slow
def test_ctrl_c_saves_and_resume_goes_on(shell):
    line = "plugrl train classic-v1 --num-procs 2 --exp-name a --algo.global-steps"
    process = shell.start(f"{line} 1000000000 --seed 9")
    until(lambda: shell.has_rows("a/metrics.jsonl"))
    port = until(
        lambda: shell.path("a/client_config.json").exists() and shell.json("a/client_config.json")
    )["settings"]["server_port"]
    assert "API key" in shell.client(port, "classic-v1").error()
    os.killpg(process.popen.pid, signal.SIGINT)
    assert "Traceback" not in process.wait(130).err and "warning" not in process.err
    until(lambda: not process.has_descendants())
    step = shell.rows("a/metrics.jsonl")[-1]["step"]

    shell.run(f"{line} {step + 8192} --resume")
    assert shell.path(f"a/checkpoints/{step + 8192}").is_dir()
    ids = shell.episodes("a", "episode")
    assert len(set(ids)) == len(ids) and shell.json("a/summary.json")["seed"] == 9


@pytest.mark.slow
def test_evaluation_is_the_same_in_any_layout(shell):
    shell.run("plugrl train classic-v1 --algo.train-itrs 1 --exp-name a")
    layouts = {
        "one": "--num-envs 1",
        "many": "--num-envs 9 --num-procs 2",
        "best": "--policy.deterministic",
    }
    for name, flags in layouts.items():
        shell.run(f"plugrl eval runs/a --seed 2 --total-episodes 20 --exp-name {name} {flags}")
    one, many, best = (shell.episodes(name, "episode", "return") for name in layouts)
    assert one == many != best
    assert shell.json("best/summary.json")["action_selection"] == "deterministic"
    shell.run("plugrl eval runs/a --seed 2 --runner.first-episode 13 --num-episodes 1 --exp-name k")
    assert shell.episodes("k", "episode", "return") == [one[13]]
    line = "plugrl eval runs/a --total-episodes 22 --resume --exp-name one"
    assert "another policy" in shell.start(f"{line} --policy.deterministic").error()
    shell.run(line)
    assert shell.episodes("one", "episode", "return")[:-2] == one


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("nothing", "Unknown command"),
        ("train nothing-v1", "Unknown env id"),
        ("train classic-v1 dummy", "Unknown training algorithm"),
        ("train classic-v1 --num-episodes 3", "--num-episodes"),
        ("train classic-v1 --policy.obs-dim 9", "does not fit classic-v1 (CartPole-v1)"),
        ("train whole-v1 --env.fault nan --num-procs 2", "must be finite"),
        ("eval nowhere", "nowhere is not a folder"),
    ],
)
def test_a_mistake_gets_one_line(shell, args, problem):
    process = shell.start(f"plugrl {args}")
    assert problem in process.error()
    until(lambda: not process.has_descendants())


@pytest.mark.slow
def test_the_cnn_learns_from_an_image_alone(shell):
    flags = "--num-envs 32 --algo.buffer-size 256 --algo.batch-size 64 --algo.update-epochs 2"
    shell.run(f"plugrl train corner-v1 {flags} --algo.train-itrs 10 --exp-name a")
    shell.run("plugrl eval runs/a --seed 1 --exp-name scores")
    assert shell.json("scores/summary.json")["success_rate"] >= 0.9


@pytest.mark.slow
def test_a_flock_learns_and_is_scored_whole(shell):
    shell.run("plugrl train boids-v1 --exp-name t")
    shell.run("plugrl eval runs/t --exp-name e --seed 1")
    summary = shell.json("e/summary.json")
    assert summary["episodes"] == 100 and summary["mean_return"] > 200
    assert summary["mean_return_ci95"] is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["atari-v1", "d4rl-v1"])
def test_a_family_trains_with_its_defaults(shell, family):
    shell.run(f"plugrl train {family} --algo.train-itrs 2 --exp-name t")
    last = shell.rows("t/metrics.jsonl")[-1]
    assert last["update"] == 2 and 0 < last["losses/approx_kl"] < 0.1


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(_socket, "__file__"), reason="needs a library to rename")
def test_a_program_that_has_loaded_cuda_gets_a_server_that_is_no_fork_of_it(shell):
    """Any library will do for the driver's."""
    shutil.copy(_socket.__file__, shell.folder / "libcuda.so.1")
    (shell.folder / "program.py").write_text(
        "import ctypes, os, sys\n"
        "from plugrl.cli import main\n"
        "if sys.argv[1:]:\n"
        "    ctypes.CDLL('libcuda.so.1')\n"
        "os.register_at_fork(after_in_child=lambda: print('a fork', flush=True))\n"
        "main('train probe-v1 --algo.train-itrs 1 --algo.buffer-size 64'.split())\n"
    )
    where = {"LD_LIBRARY_PATH": str(shell.folder), "JAX_PLATFORMS": "cpu"}
    forks = [shell.run(f"python program.py {x}", **where).out.count("a fork") for x in ("", "cuda")]
    assert forks == [2, 1]  # The client is always one.

"""Workers that fail, and clients that are killed."""

import contextlib
import os
import random
import re
import signal
import time

import pytest
from frail import FRAIL, KEYS, assert_whole, count_rows
from support import Shell, until

pytestmark = pytest.mark.slow
EPISODES = 60
PLAN = f"{FRAIL} --total-episodes {EPISODES} --runner.seed 3 --exp-name a"
RECORD = "--recorder.episode-freq 1 --recorder.no-thread0-only"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dummy_port):
    with contextlib.closing(Shell(tmp_path_factory.mktemp("unbroken"))) as shell:
        shell.client(dummy_port, PLAN).wait()
        return shell.episodes("a", *KEYS)


def replacements(process):
    return re.findall(r"warning: Worker (\d) (?:\(pid \d+\) )?(.*); replacing it", process.err)


def test_however_a_worker_fails_it_is_named_and_replaced(shell, dummy_port, unbroken):
    # Episodes 0, 10, 20 and so on are long, so each fault leaves gaps among the rows.
    faults = "--env.faults exit@build raise@7 die@14 hang@24 lock@34 --runner.hang-timeout 1"
    client = shell.client(dummy_port, f"{PLAN} --num-envs 3 {faults}").wait()
    assert [how for _, how in replacements(client)] == [
        "raised SystemExit()",
        "raised ZeroDivisionError('division by zero')",
        "was killed by SIGKILL",
        "hung for 1 s",
        "hung for 2 s",
    ]
    assert shell.episodes("a", *KEYS) == unbroken
    summary = shell.json("a/summary.json")
    assert (summary["replaced_workers"], summary["unfinished_episodes"]) == (5, 0)
    assert summary["errors"] >= 4
    assert "Traceback" not in client.err and "1 / 0" in shell.path("a/logs/client.log").read_text()
    until(lambda: not client.has_descendants())


def test_one_of_several_is_replaced_with_its_recordings(shell, dummy_port, unbroken):
    film = "--env.images --recorder.record-video --recorder.episode-freq 5"
    flags = f"--num-procs 2 --num-envs 2 {film} --recorder.no-thread0-only"
    client = shell.client(dummy_port, f"{PLAN} {flags} --env.faults die@28 raise@39").wait()
    assert sorted(worker for worker, _ in replacements(client)) == ["0", "1"]
    assert shell.episodes("a", *KEYS) == unbroken
    assert assert_whole(shell, "a") == [k for k in range(EPISODES) if k % 10 >= 8]
    assert len(list(shell.folder.rglob("*.mp4"))) == 12


def test_a_worker_that_hangs_while_building_gives_up_the_lock(shell, dummy_port, unbroken):
    flags = "--num-procs 2 --runner.use-env-lock --runner.start-method fork"
    faults = "--env.faults lock@build --runner.hang-timeout 0.4"
    client = shell.client(dummy_port, f"{PLAN} {flags} {faults}").wait()
    assert replacements(client)[0] == ("0", "hung for 4 s")
    builds = (shell.folder / "builds.txt").read_text().split()[::2]
    assert builds[:5] == ["building", "building", "built", "building", "built"]
    assert shell.episodes("a", *KEYS) == unbroken


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("raise@build", "ZeroDivisionError: division by zero"),
        ("exit@15", "SystemExit"),
    ],
)
def test_an_env_that_always_fails_ends_the_run_with_its_traceback(shell, dummy_port, fault, ending):
    client = shell.client(dummy_port, f"{PLAN} --env.faults {fault} --env.always").wait(1)
    assert client.err.endswith(f"{ending}\n") and client.err.count("Traceback") == 1
    assert "error: Worker 0 raised" in client.err and "frail_env.py" in client.err
    if "build" not in fault:
        assert shell.json("a/summary.json")["episodes"] == count_rows(shell, "a") == 15


def test_training_goes_on_with_new_episodes(shell):
    flags = "--num-procs 2 --num-envs 2 --algo.buffer-size 256 --algo.train-itrs 4 --exp-name a"
    train = shell.run(f"plugrl train {FRAIL} {flags} --env.faults die@21 raise@44")
    assert sorted(worker for worker, _ in replacements(train)) == ["0", "1"]
    assert shell.rows("a/metrics.jsonl")[-1]["step"] == 1024
    ids = shell.episodes("a", "episode")
    assert len(set(ids)) == len(ids) > 60
    until(lambda: not train.has_descendants())


def assigning(shell):
    flags = f"--algo.num-episodes {EPISODES} --algo.assign-episodes --seed 3"
    return shell.server(f"dummy-policy eval {flags}")


def test_assigned_episodes_outlast_workers_and_their_client(shell, unbroken):
    server = assigning(shell)
    line = f"{FRAIL} --num-envs 3 {RECORD} --env.step-seconds 0.005 --exp-name a"
    line += " --env.faults die@7 raise@14"
    client = shell.client(server.port, line)
    until(lambda: count_rows(shell, "a") > 20)
    # The process that writes the rows falls behind, and dies with what it was sent.
    client.popen.send_signal(signal.SIGSTOP)
    time.sleep(0.3)
    client.popen.kill()
    shell.client(server.port, f"{line} --resume").wait()
    server.wait()
    assert shell.episodes("a", *KEYS) == unbroken
    assert assert_whole(shell, "a") == list(range(EPISODES))


def test_a_client_killed_at_random_moments_ends_with_each_episode_once(shell, dummy_port, unbroken):
    line, rng = f"{PLAN} {RECORD} --env.step-seconds 0.02", random.Random(0)
    kills = 0
    for resume in ["", *["--resume"] * 5]:
        layout = f"--num-procs {rng.randint(1, 2)} --num-envs {rng.randint(1, 3)}"
        before = count_rows(shell, "a")
        client = shell.client(dummy_port, f"{line} {layout} {resume}")
        if resume and rng.random() < 0.4:
            time.sleep(rng.uniform(0, 1))  # While it starts.
        else:
            until(lambda: count_rows(shell, "a") > before or client.popen.poll() == 0)  # noqa: B023
            time.sleep(rng.uniform(0, 0.2))
        if client.popen.poll() is None:
            rng.choice([os.kill, os.killpg])(client.popen.pid, signal.SIGKILL)
            kills += 1
    shell.client(dummy_port, f"{line} --num-envs 8 --resume").wait()
    assert kills >= 3 and shell.episodes("a", *KEYS) == unbroken
    assert assert_whole(shell, "a") == list(range(EPISODES))


def test_a_resume_mends_what_a_kill_between_two_writes_leaves(shell, dummy_port, unbroken):
    line = f"{PLAN} {RECORD} --num-envs 4"
    shell.client(dummy_port, line).wait()
    shell.path("a/summary.json").unlink()
    shell.client(dummy_port, f"{line} --resume").wait()
    assert shell.json("a/summary.json")["episodes"] == EPISODES

    rows = shell.path("a/episodes.jsonl")
    os.truncate(rows, rows.stat().st_size * 3 // 4)
    stats = shell.path("a/rollout/proc_000/metrics/obs_stats.jsonl")
    os.truncate(stats, stats.stat().st_size - 9)
    shell.client(dummy_port, f"{line} --resume").wait()
    assert shell.episodes("a", *KEYS) == unbroken
    assert assert_whole(shell, "a") == list(range(EPISODES))

"""Every command ends promptly and cleanly, whatever it is doing."""

import os
import socket
import time
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from frail import FRAIL, count_rows
from support import PLUGINS, PlainClient, until

pytestmark = pytest.mark.slow
PROMPT_S = 10
TRAIN = f"plugrl train {FRAIL} --num-envs 2 --algo.buffer-size 64 --exp-name a"
RUN = PLUGINS.parent / "formats" / "format-1"


def end(process, signum):
    """Ctrl-C goes to the whole group, as from a terminal, and the others to the command alone."""
    began = time.monotonic()
    (os.killpg if signum == SIGINT else os.kill)(process.popen.pid, signum)
    process.wait(-signum if signum == SIGKILL else 128 + signum)
    until(lambda: not process.has_descendants())
    assert time.monotonic() - began < PROMPT_S
    assert not any(word in process.err for word in ("Traceback", "warning", "error")), process.err


def struck(shell, fault):
    until((shell.folder / fault).exists, fault)


def slow_import(shell, module, only_in_a_child=False):
    """Variables under which importing `module` takes for ever, having left a file `importing`."""
    (folder := shell.folder / "site").mkdir()
    (folder / "sitecustomize.py").write_text(f"""
import sys, time
def hook(event, args):
    if event == "import" and args[0] == {module!r}:
        if ("--multiprocessing-fork" in sys.orig_argv) == {only_in_a_child}:
            open("importing", "w").close()
            time.sleep(999)
sys.addaudithook(hook)
""")
    return {"PYTHONPATH": f"{folder}:{PLUGINS}"}


@pytest.mark.parametrize(
    ("line", "module", "in_a_child", "signum"),
    [
        ("plugrl-run-env-client probe-v1", "gymnasium", False, SIGINT),
        ("plugrl-run-env-client probe-v1", "multiprocessing.spawn", True, SIGINT),
        ("plugrl-run-server dummy-policy dummy --port 0", "numpy", False, SIGINT),
        ("plugrl-run-server gaussian-policy ppo --port 0", "jax", False, SIGTERM),
        (TRAIN, "tyro", False, SIGTERM),
        (TRAIN, "jax", True, SIGINT),
        (f"plugrl eval {RUN}", "jax", False, SIGTERM),
        (f"plugrl report {RUN} --output page.html", "matplotlib", False, SIGINT),
    ],
    ids=lambda value: " ".join(str(value).split()[:2]).split(" /")[0],
)
def test_while_starting(shell, line, module, in_a_child, signum):
    process = shell.start(line, **slow_import(shell, module, in_a_child))
    struck(shell, "importing")
    end(process, signum)
    assert not list(shell.folder.glob("*page*"))


@pytest.mark.parametrize(("signum", "listens"), [(SIGINT, False), (SIGTERM, True)])
def test_while_waiting_for_a_server(shell, signum, listens):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        client = shell.client(held.getsockname()[1], "probe-v1 --num-procs 2")
        with held.accept()[0] if listens else held:
            listens or client.expect("Waiting for a server")
            end(client, signum)
    assert not list(shell.path("").iterdir())


@pytest.mark.parametrize(
    ("fault", "flags", "signum"),
    [
        ("hang@build", "", SIGINT),
        ("hang@5", "", SIGINT),
        ("finalize@5", "--runner.start-method inline", SIGTERM),
        ("lock@5", "", SIGTERM),
        ("lock@5", "", SIGKILL),
    ],
)
def test_in_a_long_call_of_the_env(shell, dummy_port, fault, flags, signum):
    line = f"{FRAIL} --num-episodes 9 --env.step-seconds 0.003 --env.faults {fault} {flags}"
    client = shell.client(dummy_port, f"{line} --exp-name a")
    struck(shell, fault)
    end(client, signum)
    if fault in ("hang@5", "finalize@5"):
        summary = shell.json("a/summary.json")
        assert (summary["episodes"], summary["unfinished_episodes"]) == (5, 1)
    elif signum == SIGTERM:
        assert shell.json("a/summary.json")["episodes"] == count_rows(shell, "a")


def test_a_server_in_a_long_update(shell):
    flags = "--algo.fake-learn-freq 1 --algo.fake-learn-duration-sec 999"
    server = shell.server(f"dummy-policy dummy {flags}")
    with PlainClient(server.port) as client:
        client.infer([0])
        client.feedback([0])
        time.sleep(0.3)
        end(server, SIGINT)
        assert client.closing()[0] == 1001


def test_training_in_a_long_update(shell):
    train = shell.start(f"{TRAIN} --algo.update-epochs 100000 --algo.batch-size 2")
    until(lambda: count_rows(shell, "a") >= 3)
    time.sleep(3)
    end(train, SIGINT)
    assert not shell.has_rows("a/metrics.jsonl"), "the update was not long"
    assert shell.json("a/summary.json")["episodes"] == count_rows(shell, "a")


def test_training_without_stdin_is_killed_and_its_evaluation_terminated(shell):
    train = shell.start(TRAIN, closed_stdin=True)
    until(lambda: shell.has_rows("a/metrics.jsonl"))
    end(train, SIGKILL)
    assert shell.path(f"a/checkpoints/{shell.rows('a/metrics.jsonl')[-1]['step']}").is_dir()
    assert shell.json("a/summary.json")["episodes"] == count_rows(shell, "a")

    evaluation = shell.start(
        "plugrl eval runs/a --env.faults hang@70 --exp-name b", closed_stdin=True
    )
    struck(shell, "hang@70")
    end(evaluation, SIGTERM)
    assert shell.json("b/summary.json")["episodes"] == count_rows(shell, "b") > 60

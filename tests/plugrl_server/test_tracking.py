"""Weights & Biases: the real package only offline, and a stand-in for its failures."""

import json
import logging
import os
import signal
import socket
import struct

import pytest
from support import PlainClient, until

from plugrl_protocol.errors import PlugRLError
from plugrl_server import tracking
from plugrl_server.tracking import TrackConfig, Tracker

STAND_IN = """
import json, os, signal, time

def step(name, /, **what):
    with open("runs/wandb.jsonl", "a") as file:
        print(json.dumps({"call": name, "pid": os.getpid(), **what}), file=file)
    exec(os.environ.get(f"ON_{name.upper()}", ""))

Settings = dict

class init:
    offline, config = True, property(lambda self: self)
    def __init__(self, **about): step("init", environment=dict(os.environ), **about)
    def define_metric(self, *args, **keywords): pass
    def update(self, config, allow_val_change): step("update", config=config)
    def log(self, row): step("log", row=row)
    def finish(self): step("finish")
"""
KEY = "a-key-that-must-stay-here"


@pytest.fixture
def stand_in(shell):
    (site := shell.folder / "site").mkdir()
    (site / "wandb.py").write_text(STAND_IN)
    return {"PYTHONPATH": str(site)}


def play(port, steps, **options):
    with PlainClient(port, **options) as client:
        for _ in range(steps):
            client.infer([0])
            client.feedback([0], ended=[0], reward=2.0)
        client.infer([0])


def test_a_stopped_run_sends_its_last_row_but_never_the_key_nor_to_another_runs_id(shell, stand_in):
    flags = "dummy-policy eval --track.enabled --track.project-name p --track.entity e --exp-name x"
    server = shell.server(flags, PLUGRL_API_KEY=KEY, **stand_in)
    play(server.port, 3, additional_headers={"Authorization": f"Api-Key {KEY}"})
    os.killpg(server.popen.pid, signal.SIGINT)
    server.wait(128 + signal.SIGINT)
    init, *calls, finish = shell.rows("wandb.jsonl")
    assert [init[key] for key in ("project", "entity", "name", "id")] == ["p", "e", "x", None]
    assert init["config"]["policy"]["name"] == "dummy-policy" and finish["call"] == "finish"
    last = [call["row"] for call in calls if call["call"] == "log"][-1]
    assert (last["step"], last["rollout/reward"]) == (3, 2) and None not in last.values()
    assert KEY not in shell.path("wandb.jsonl").read_text() and "warning" not in server.err


@pytest.mark.slow
def test_a_run_goes_on_when_its_tracker_crashes(shell, stand_in):
    flags = "dummy-policy eval --track.enabled --exp-name x"
    server = shell.server(flags, ON_LOG="os.kill(os.getpid(), signal.SIGKILL)", **stand_in)
    play(server.port, 1)
    server.expect("warning: Weights & Biases failed, and the run goes on without it")
    play(server.port, 2)
    assert server.stop().err.count("warning") == 1
    assert shell.rows("x/metrics.jsonl")[-1]["step"] == 3


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.parametrize(
    ("call", "fault", "warning"),
    [
        ("init", "raise OSError('no network')", "goes on without it: OSError: no network"),
        ("init", "input('Paste your key: ')", "goes on without it: EOFError"),
        ("log", "print('noise'); raise SystemExit('quota')", "SystemExit: quota"),
        ("finish", "os._exit(7)", "ended with code 7"),
        ("init", "time.sleep(600)", "did not finish"),
        ("log", "time.sleep(600)", "did not finish"),
        ("init", "import atexit; atexit.register(time.sleep, 600)", "did not finish"),
    ],
)
def test_a_fault_costs_one_warning_and_leaves_no_process(
    shell, stand_in, monkeypatch, caplog, call, fault, warning
):
    monkeypatch.chdir(shell.folder)
    monkeypatch.setenv("PYTHONPATH", stand_in["PYTHONPATH"])
    monkeypatch.setenv(f"ON_{call.upper()}", fault)
    monkeypatch.setattr(tracking, "_log", logging.getLogger("tracking"))
    if warning == "did not finish":
        monkeypatch.setattr(tracking, "_FINISH_S", 0.1)
    config = dict.fromkeys(["env", "policy", "algorithm", "versions"])
    shell.path("x").mkdir(parents=True)
    settings = {"settings": {"policy": {}, "algo": {}}}
    shell.path("x/server_config.json").write_text(json.dumps(config | settings))

    tracker = Tracker.start(TrackConfig(enabled=True), shell.path("x"), "id")
    for _ in range(100):  # More than a pipe holds.
        tracker.write(json.dumps({"step": 1, "x" * 2000: 1}).encode() + b"\n")
    until(lambda: shell.has_rows("wandb.jsonl"))
    tracker.close()
    assert len(caplog.messages) == 1 and warning in caplog.text
    until(lambda: has_ended(shell.rows("wandb.jsonl")[0]["pid"]))


def test_flags_that_would_do_nothing_are_refused(monkeypatch):
    with pytest.raises(PlugRLError, match=r"need --track\.enabled"):
        TrackConfig(entity="team")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(PlugRLError, match="uv sync --extra wandb"):
        TrackConfig(enabled=True)


def records_in(file):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, of fragments with 7 bytes of header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) in range(1, 7):
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def as_map(items):
    return {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


@pytest.mark.slow
def test_the_real_wandb_keeps_a_resumed_runs_metrics_and_settings_offline(shell):
    pytest.importorskip("wandb")
    with socket.create_server(("127.0.0.1", 0)) as trap:
        here = f"http://127.0.0.1:{trap.getsockname()[1]}"
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        offline |= {f"WANDB_X_DISABLE_{x}": "true" for x in ("STATS", "MACHINE_INFO", "VIEWER")}
        offline |= {f"WANDB_{x}_DIR": str(shell.folder / x) for x in ("CONFIG", "CACHE", "DATA")}
        addresses = "WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", "HTTPS_PROXY"
        offline |= dict.fromkeys(addresses, here)
        line = "plugrl train classic-v1 --track.enabled --track.project-name p --track.entity e"
        line += " --algo.buffer-size 512 --exp-name x --algo.train-itrs"
        for more in ("2", "3 --resume"):
            done = shell.run(f"{line} {more}", **offline)
            assert "Tracking in Weights & Biases: offline" in done.out and "warning" not in done.err
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()

    files = sorted(shell.path("x/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in records_in(file)]
    runs = {(x.run.project, x.run.entity, x.run.run_id) for x in records if x.HasField("run")}
    assert runs == {("p", "e", shell.json("x/server_config.json")["run_id"])}
    sent = [as_map(x.history.item) for x in records if x.HasField("history")]
    assert [{k: x for k, x in row.items() if k[0] != "_"} for row in sent] == [
        {k: x for k, x in row.items() if x is not None} for row in shell.rows("x/metrics.jsonl")
    ]
    assert [row["step"] for row in sent] == [512, 1024, 1536]
    settings = as_map(item for x in records for item in x.config.update)
    assert (settings["algo"]["name"], settings["algo"]["buffer_size"]) == ("ppo", 512)
    assert (settings["env"]["name"], settings["num_envs"]) == ("CartPole-v1", 64)

"""Workers on a two-node Ray cluster, which sees none of the client's files."""

import contextlib
import importlib.util
import re
import subprocess

import numpy as np
import pytest
from frail import KEYS, assert_whole, count_rows
from ray_cluster import ADDRESS, HEAD, SECOND, Island, kill, processes_of
from support import PLUGINS, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
]
KEY = "a-key-that-is-written-nowhere"
RAY = f"--ray-address {ADDRESS}"
PLAN = "mine.py --runner.seed 3 --num-envs 2"
MINE = """
import logging, os
from frail_env import FrailConfig, FrailEnv
from plugrl_env_client.envs.base_env import Observation
from plugrl_env_client.utils.registration import register_env, register_env_config

register_env_config("mine-v1")(FrailConfig)

@register_env("mine-v1")
class Mine(FrailEnv):
    def note(self, what):
        from tools.noise import NAME

        seen = [os.getenv(x) for x in ("MUJOCO_EGL_DEVICE_ID", "CUDA_VISIBLE_DEVICES")]
        logging.getLogger("plugrl").info("%s %s on GPU %s/%s in %s", what, NAME, *seen, __file__)

    def observe(self, rows):
        from tools.noise import frames

        images = {"camera": frames(self.seeds[rows] + self.t[rows])} if self.config.images else {}
        return Observation(images, {"obs": self.t[rows, None] / 10})
"""
NOISE = """
import pathlib
import numpy as np

NAME = pathlib.Path(__file__).with_name("name.txt").read_text()

def frames(seeds):
    return np.stack([np.random.default_rng(x).integers(0, 256, (128, 128, 3), "u1") for x in seeds])
"""


@pytest.fixture(scope="module")
def island():
    with Island() as island:
        yield island


@pytest.fixture(scope="module")
def nodes(island):
    return [island.head("--num-cpus 2 --num-gpus 2"), island.second("--num-cpus 2")]


@pytest.fixture(scope="module")
def server(island):
    """The flags that reach a server which wants TLS and a key."""
    with contextlib.closing(island.shell()) as shell:
        pem, key = shell.folder / "cert.pem", shell.folder / "key.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
        more = ["-addext", f"subjectAltName=IP:{HEAD}", "-out", pem, "-keyout", key]
        subprocess.run([*make.split(), *more], check=True, capture_output=True)
        flags = f"--host {HEAD} --tls-cert {pem} --tls-key {key}"
        port = shell.server(f"dummy-policy dummy {flags}", PLUGRL_API_KEY=KEY).port
        yield f"--server-host wss://{HEAD}:{port} --tls-ca {pem}"


@pytest.fixture
def shell(island):
    with contextlib.closing(island.shell()) as shell:
        (shell.folder / "tools").mkdir()
        files = {"mine.py": MINE, "frail_env.py": (PLUGINS / "frail_env.py").read_text()}
        files |= {"tools/__init__.py": "", "tools/noise.py": NOISE, "tools/name.txt": "noise"}
        for name, text in (files | {"private.py": ""}).items():
            (shell.folder / name).write_text(text)
        yield shell


@pytest.fixture
def client(shell, server):
    return lambda flags: shell.start(
        f"plugrl-run-env-client {PLAN} {server} {flags}", PLUGRL_API_KEY=KEY
    )


def placements(shell, name):
    log = shell.path(f"{name}/logs/client.log").read_text()
    return [(int(pid), node) for pid, node in re.findall(r"is pid (\d+) on (\S+)", log)]


def recorded_files(shell, name):
    sampled = shell.path(name).glob("rollout/*/sampled/**/*")
    return {x.relative_to(shell.path(name)): x.read_bytes() for x in sampled if x.is_file()}


def test_an_evaluation_equals_a_local_one_with_its_logs_and_recordings(
    island, nodes, shell, client
):
    flags = "--num-procs 2 --total-episodes 24 --env.images --recorder.no-thread0-only"
    flags += " --recorder.episode-freq 3 --recorder.record-trajectory --recorder.record-video"
    here = client(f"{flags} --exp-name here")
    there = client(f"{flags} --exp-name there {RAY} --ray-cpus 2").wait()
    here.wait()
    assert {node for _, node in placements(shell, "there")} == {HEAD, SECOND}
    assert shell.episodes("there", *KEYS) == shell.episodes("here", *KEYS)
    assert len(assert_whole(shell, "there")) == 8 and "warning" not in there.err
    ours, theirs = recorded_files(shell, "here"), recorded_files(shell, "there")
    assert ours.keys() == theirs.keys() and max(map(len, theirs.values())) > 2**20
    for name in ours:
        if name.suffix == ".npz":  # A zip file holds the time.
            a, b = (dict(np.load(shell.path(run) / name)) for run in ("here", "there"))
            np.testing.assert_equal(a, b)
        else:
            assert ours[name] == theirs[name], name

    log = shell.path("there/logs/client.log").read_text()
    copies = re.findall(r"\[worker \d\] built noise on GPU None/\w* in (\S+)", log)
    assert len(copies) == 2 and all(x.startswith(str(island.scratch)) for x in copies)
    assert not list(island.scratch.glob("plugrl-*"))
    written = (x for x in island.folder.rglob("*") if x.is_file())
    assert not [x for x in written if KEY.encode() in x.read_bytes()]


def test_workers_render_on_their_own_gpus_and_end_with_a_killed_client(
    island, nodes, shell, client
):
    flags = f"{RAY} --ray-gpus 1 --num-procs 2 --total-episodes 9999 --exp-name a"
    running = client(f"{flags} --env.faults lock@8 lock@9")
    running.expect(r"(?s)built noise.*built noise")
    assert sorted(re.findall(r"built noise on GPU (\S+)", running.out)) == ["0/0", "1/1"]
    until(lambda: len(list(island.scratch.glob("*/lock@*"))) == 2)  # Both hang, deaf to signals.
    assert list(island.scratch.rglob("mine.py")) and not list(island.scratch.rglob("private.py"))
    workers = {pid for pid, _ in placements(shell, "a")}
    assert len(workers & processes_of(nodes[0])) == 2
    running.popen.kill()
    until(lambda: not workers & processes_of(nodes[0]), "the workers' end")


def test_what_cannot_work_is_said(nodes, shell, client):
    crash = client(f"{RAY} --env.faults raise@build --env.always")
    too_large = client(f"{RAY} --ray-gpus 3 --ray-timeout 1")
    loopback = shell.start(f"plugrl-run-env-client dummy-v1 {RAY}")
    absent = shell.start(f"plugrl train classic-v1 --ray-address {HEAD}:1")
    assert (
        "no node can hold a worker with --ray-cpus 1 and --ray-gpus 3"
        in (too_large.wait(1).err.partition("error: Ray did not place Worker 0")[2])
    )
    assert "--server-host 127.0.0.1 would mean that node" in loopback.error()
    assert f"Cannot join Ray at {HEAD}:1" in absent.error()
    assert "That is 3 failures" in crash.wait(1).err and "ZeroDivisionError" in crash.err


def test_training_learns(nodes, shell):
    shell.run(f"plugrl train classic-v1 {RAY} --num-procs 2 --ray-cpus 2 --exp-name a")
    assert {node for _, node in placements(shell, "a")} == {HEAD, SECOND}
    assert shell.json("a/server_config.json")["settings"]["host"] == HEAD
    shell.run("plugrl eval runs/a --exp-name scores")
    assert shell.json("scores/summary.json")["mean_return"] >= 475


def test_killing_a_node_loses_no_episode(island, nodes, shell, client):
    flags = (
        "--num-procs 2 --total-episodes 120 --recorder.episode-freq 1 --recorder.no-thread0-only"
    )
    here = client(f"{flags} --exp-name here")
    there = client(f"{flags} --exp-name there {RAY} --ray-cpus 2 --env.step-seconds 0.01")

    def both_play():
        rows = shell.rows("there/episodes.jsonl") if count_rows(shell, "there") else []
        return len({row["episode"] % 2 for row in rows}) == 2

    until(both_play)
    kill(nodes[1])
    there.wait()
    here.wait()
    assert f"on {SECOND}) was lost with its node" in there.err
    assert placements(shell, "there")[-1][1] == HEAD
    assert shell.episodes("there", *KEYS) == shell.episodes("here", *KEYS)
    assert assert_whole(shell, "there") == list(range(120))
    assert shell.json("there/summary.json")["replaced_workers"] == 1
    nodes[1] = island.second("--num-cpus 2")


def test_lost_actors_do_not_count_as_crashes(nodes, shell, client):
    # A worker's parent is its actor, and all the nodes have one TMPDIR.
    (shell.folder / "tools/__init__.py").write_text(
        "import os, pathlib, time\n"
        "marks = [pathlib.Path(os.environ['TMPDIR'], f'loss-{n}') for n in range(3)]\n"
        "if left := [mark for mark in marks if not mark.exists()]:\n"
        "    left[0].touch(), os.kill(os.getppid(), 9), time.sleep(99)\n"
    )
    running = client(f"{RAY} --total-episodes 4 --exp-name a").wait()
    assert running.err.count("was lost with its node or its Ray actor") == 3
    assert shell.episodes("a", "episode") == [(0,), (1,), (2,), (3,)]


def test_a_local_cluster_keeps_to_loopback_and_ends_with_the_run(shell, client):
    running = client("--ray-address local --total-episodes 99999 --exp-name a")
    until(lambda: count_rows(shell, "a") or running.popen.poll())
    assert f"in {shell.folder / 'mine.py'}" in running.out  # Not a copy, where the node has it.
    ports = shell.run("python -c \"import os; os.system('ss -Hltnp')\"").out.splitlines()
    pids = "|".join(map(str, processes_of(running)))
    hosts = {x.split()[3].rpartition(":")[0] for x in ports if re.search(f"pid=({pids}),", x)}
    assert hosts and hosts <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}, "\n".join(ports)
    running.stop()
    assert shell.json("a/summary.json")["episodes"] == count_rows(shell, "a")
    until(lambda: not processes_of(running), "Ray's end")

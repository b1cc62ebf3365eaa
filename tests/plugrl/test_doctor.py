"""`plugrl doctor`, on this machine and on made-up ones."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import pytest
from machines import NO_EGL, NO_GL, Machine, needs_no_gpu
from openpi_peers import OpenPiServer
from support import PlainClient, stock_server, until

from plugrl_env_client.catalog import FAMILIES
from plugrl_protocol.codec import pack

slow = pytest.mark.slow
EXTRAS = {"jax", "mujoco", "numba", "imageio_ffmpeg", "robosuite", "libero", "ale_py"}
KEY = "a-secret-key"


@pytest.fixture
def machine(tmp_path):
    """The base install."""
    (machine := Machine(tmp_path)).without(*EXTRAS)
    return machine


@pytest.fixture
def examine(shell, machine):
    """The checks by name. Each run also shows that the exit status follows the faults."""

    def examine(args="", having=(), **variables):
        machine.without(*EXTRAS - set(having))
        doctor = shell.start(f"plugrl doctor --json {args}", **machine.variables | variables)
        code = doctor.popen.wait(90)
        assert not doctor.err and KEY not in doctor.out
        report = json.loads(doctor.out)
        is_well = all(check["status"] != "fault" for check in report["checks"])
        assert (report["ok"], code) == (is_well, 0 if is_well else 1)
        return {check["name"]: check for check in report["checks"]}

    return examine


def says(check, status, *words):
    assert check["status"] == status and all(word in check["detail"] for word in words), check


def test_a_full_install_renders_encodes_differentiates_and_reaches_a_server(
    shell, examine, dummy_port
):
    (home := shell.folder / "home").mkdir()
    (shell.folder / "numpy.py").write_text("raise SystemExit('a file of the user')")
    checks = examine(f"127.0.0.1:{dummy_port}", EXTRAS, XDG_CACHE_HOME=str(home))
    says(checks["mujoco-v1"], "ok")
    says(checks["opengl"], "ok", "egl drew a frame")
    says(checks["ffmpeg"], "ok", "encoded a frame")
    assert "ran grad, jit and vmap" in checks["jax"]["detail"] and checks["jax"]["facts"]["devices"]
    says(checks["server"], "ok", "is plugrl", "policy dummy-policy", "device cpu", "round trip")
    assert checks["server"]["facts"]["round_trip_ms"] > 0
    assert not (home / "plugrl").exists() and not shell.path("").exists()


def test_the_base_install_has_no_fault_and_fits_one_screen(shell, machine, dummy_port):
    out = shell.run(f"plugrl doctor --server-port {dummy_port}", **machine.variables).out
    lines = out.splitlines()
    assert sum(len(line) // 101 + 1 for line in lines) <= 24 and lines[-1] == "No faults."
    rows = {line.split()[1]: line for line in lines}
    for family in FAMILIES.values():
        if family.module.startswith("plugrl_env_client."):
            extra = family.env_class.extra
            assert (f"uv sync --extra {extra}" if extra else "ok") in rows[family.uid]
    assert "--extra video" in rows["ffmpeg"] and "--extra" in rows["jax"]


@slow
def test_families_that_clash_or_break(machine, examine):
    plugin = """
from plugrl_env_client.envs.base_env import BaseEnv
from plugrl_env_client.utils.registration import register_env
print("noise")
for extra in ("libero", "robomimic"):
    register_env(f"my-{extra}")(type("Env", (BaseEnv,), {"extra": extra}))
raise ImportError("no simulator")
"""
    machine.module("mine", plugin)
    machine.package("mine", "1", "plugrl.envs", "mine")
    machine.package("robosuite", "1.4.0")
    machine.package("mujoco", "3.3.2")
    machine.package("msgpack", "0.6")
    checks = examine()
    says(checks["my-libero"], "ok")
    clash = "uv sync --extra robomimic (not with libero; needs robosuite==1.4.1, not 1.4.0)"
    says(checks["my-robomimic"], "missing", clash)
    says(checks["plugin"], "fault", "mine: ImportError: no simulator")
    says(checks["packages"], "fault", "msgpack>=1.1, not 0.6")


@slow
@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        (NO_EGL, "ok", "osmesa drew a frame"),
        (NO_GL, "warning", "apt-get install libosmesa6"),
        (NO_EGL | {"MUJOCO_GL": "egl"}, "fault", "apt-get install libegl1"),
    ],
)
def test_opengl(examine, variables, status, words):
    says(examine(having=["mujoco"], **variables)["opengl"], status, words)


@slow
def test_an_ffmpeg_that_cannot_encode(machine, examine):
    program = machine.program("ffmpeg", "echo \"Unknown encoder 'libx264'\" >&2; exit 8")
    checks = examine(having=["imageio_ffmpeg"], IMAGEIO_FFMPEG_EXE=program)
    says(checks["ffmpeg"], "fault", "Unknown encoder", "IMAGEIO_FFMPEG_EXE")


@slow
@needs_no_gpu
def test_jax_gets_the_servers_diagnosis(machine, examine):
    machine.card("550.54.15")
    checks = examine()
    says(checks["gpu"], "ok", "NVIDIA A100 (driver 550.54.15)")
    says(checks["jax"], "missing", "uv sync --extra cuda")
    says(examine(having=["jax"])["jax"], "warning", "vmap on cpu", "CPU-only", "--extra cuda")
    machine.cuda_build(13)
    says(examine(having=["jax"])["jax"], "fault", "550.54.15 is too old", "580 or later")
    machine.package("jaxlib", "0.4.30")
    says(examine(having=["jax"])["jax"], "fault", "mismatched", "not 0.4.30")


def hang_in_jax(machine):
    """Gives a function for the ids of the process that hangs and of one that it started."""
    file = machine.folder / "pids"
    machine.module(
        "jax",
        "import os, pathlib, subprocess, time\n"
        "child = subprocess.Popen(['sleep', '100'])\n"
        f"pathlib.Path('{file}').write_text(f'{{os.getpid()}},{{child.pid}}')\n"
        "time.sleep(100)",
    )
    return lambda: until(lambda: file.exists() and file.read_text())


def have_ended(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True)
    return all(state.startswith("Z") for state in states.stdout.split())


@slow
def test_a_crash_and_a_hang_cost_only_their_own_checks(machine, examine):
    pids = hang_in_jax(machine)
    machine.module(
        "imageio_ffmpeg", "import os\nprint('bad driver', flush=True)\nos.kill(os.getpid(), 9)"
    )
    checks = examine("--timeout 10", ["jax", "imageio_ffmpeg"])
    says(checks["jax"], "fault", "hung for 10 s")
    says(checks["ffmpeg"], "fault", "crashed (Killed", "bad driver")
    says(checks["dummy-v1"], "ok")
    until(lambda: have_ended(pids()))


@pytest.mark.parametrize(
    ("signum", "code"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 143, marks=slow),
        pytest.param(signal.SIGKILL, -9, marks=slow),
    ],
)
def test_a_signal_ends_it_and_all_that_it_started(shell, machine, signum, code):
    machine.without(*EXTRAS - {"jax"})
    find_pids = hang_in_jax(machine)
    doctor = shell.start("plugrl doctor --timeout 100", **machine.variables)
    pids, began = find_pids(), time.monotonic()
    os.killpg(doctor.popen.pid, signum)
    assert doctor.wait(code).err == ""
    until(lambda: have_ended(pids))
    assert time.monotonic() - began < 10


@slow
def test_the_key_is_used_and_never_shown(shell, examine):
    port = shell.server(PLUGRL_API_KEY=KEY).port
    # This server is no proxy, so a connection that took it for one would fail.
    proxy = dict.fromkeys(["ws_proxy", "http_proxy", "https_proxy"], f"http://127.0.0.1:{port}")
    proxy |= {"no_proxy": "", "NO_PROXY": ""}
    flags = f"--server-host localhost --server-port {port}"
    says(examine(flags, PLUGRL_API_KEY=KEY, **proxy)["server"], "ok", "round trip")
    says(examine(flags, PLUGRL_API_KEY=f"not-{KEY}")["server"], "fault", "refused the API key")

    def echo(connection):
        connection.send(f"\x1b[2J{connection.request.headers['Authorization']}")

    with stock_server(echo) as port:
        check = examine(f"ws://127.0.0.1:{port}/?key={KEY}", PLUGRL_API_KEY=KEY)["server"]
    says(check, "fault", "does not speak PlugRL's protocol: it says: [2JApi-Key ***")


@slow
def test_addresses_where_no_server_answers(examine):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        flags = f"127.0.0.1:{taken.getsockname()[1]} --connect-timeout 0.3"
        says(examine(flags)["server"], "fault", "No server at", "refused")
        taken.listen()
        says(examine(flags)["server"], "fault", "said nothing")


@slow
def test_the_round_trip_is_that_of_the_network(examine):
    def greet_and_answer_late(connection):
        receive = connection.protocol.receive_data
        connection.protocol.receive_data = lambda data: (time.sleep(0.2), receive(data))
        connection.send(pack({"message_type": "metadata", "data": {}}))
        with contextlib.suppress(Exception):
            connection.recv()

    with stock_server(greet_and_answer_late) as port:
        check = examine(f"127.0.0.1:{port}")["server"]
    says(check, "ok", "is a server")
    assert 200 <= check["facts"]["round_trip_ms"] < 2000


@slow
def test_a_server_in_a_long_update_greets_at_once(shell, examine):
    flags = "--algo.fake-learn-freq 1 --algo.fake-learn-duration-sec 100"
    port = shell.server(f"dummy-policy dummy {flags}").port
    with PlainClient(port) as client:
        client.infer([0])
        client.feedback([0])
        check = examine(f"127.0.0.1:{port} --connect-timeout 1")["server"]
    says(check, "ok", "is plugrl", "round trip")


@slow
def test_a_server_that_is_starting_is_busy_and_not_at_fault(examine):
    def healthy(connection, request):
        return connection.respond(200, "ok") if request.path == "/healthz" else None

    with stock_server(list, process_request=healthy) as port:
        check = examine(f"127.0.0.1:{port} --connect-timeout 0.3")["server"]
    says(check, "warning", "is busy", "round trip")


@slow
def test_an_openpi_server_is_named_and_asked_for_nothing(examine):
    with OpenPiServer(None, {"reset_pose": [0.5]}) as server:
        check = examine(f"127.0.0.1:{server.port}")["server"]
    says(check, "ok", "is an openpi server", "round trip")
    assert not server.requests


@slow
def test_a_certificate_to_trust(shell, examine):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(request.split(), cwd=shell.folder, check=True, capture_output=True)
    port = shell.server("dummy-policy dummy --tls-cert cert --tls-key key").port
    says(examine(f"wss://127.0.0.1:{port}")["server"], "fault", "--tls-ca")
    says(examine(f"wss://127.0.0.1:{port} --tls-ca cert")["server"], "ok", "round trip")


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("127.0.0.1:port", "An address is HOST, HOST:PORT"),
        pytest.param("127.0.0.1:0", "An address is", marks=slow),
        pytest.param(f"http://127.0.0.1/{KEY}", "not 'http://127.0.0.1/***'", marks=slow),
        pytest.param("127.0.0.1 --server-host ::1", "either an address or", marks=slow),
        pytest.param("--timeout 0", "--timeout must be above 0", marks=slow),
    ],
)
def test_a_mistake_gets_one_line(shell, args, problem):
    assert problem in shell.start(f"plugrl doctor {args}", PLUGRL_API_KEY=KEY).error()

"""Who can reach a server, and what they learn."""

import contextlib
import http.client
import socket
import ssl
import subprocess

import pytest
from fuzzing import HANDSHAKE
from support import PlainClient
from websockets.exceptions import InvalidStatus

from plugrl_protocol.errors import PlugRLError
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.options import ListenOptions

KEY = "correct-horse-7"


@pytest.fixture
def asked_for(monkeypatch):
    """The hosts that a listener wants to bind. It gets loopback whatever they are."""
    hosts, create = [], socket.create_server

    def on_loopback(address, **_):
        hosts.append(address[0])
        return create(("127.0.0.1", 0))

    monkeypatch.setattr(socket, "create_server", on_loopback)
    monkeypatch.delenv("PLUGRL_API_KEY", raising=False)
    return hosts


def test_the_default_is_loopback(asked_for):
    Listener(ListenOptions()).close()
    assert asked_for == ["127.0.0.1"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_another_interface_needs_a_key_or_a_flag(asked_for, monkeypatch, host):
    for key in "", "  ":
        monkeypatch.setenv("PLUGRL_API_KEY", key)
        with pytest.raises(PlugRLError, match=r"PLUGRL_API_KEY.*--allow-unauthenticated"):
            Listener(ListenOptions(host=host))
    assert not asked_for
    Listener(ListenOptions(host=host, allow_unauthenticated=True)).close()
    monkeypatch.setenv("PLUGRL_API_KEY", KEY)
    Listener(ListenOptions(host=host)).close()
    assert asked_for == [host, host]


def test_a_key_that_no_client_could_send_is_refused(asked_for, monkeypatch):
    monkeypatch.setenv("PLUGRL_API_KEY", "caf\udce9")
    with pytest.raises(PlugRLError, match="printable ASCII"):
        Listener(ListenOptions())


@pytest.mark.slow
def test_without_the_key_nothing_is_told_and_the_key_is_never_written(shell):
    server = shell.server("dummy-policy dummy --log-level debug", PLUGRL_API_KEY=KEY)
    for wrong in "", f"Api-Key {KEY[:-1]}", f"Api-Key {KEY}8", f"Bearer {KEY}", "Api-Key é":
        header = f"Authorization: {wrong}\r\n".encode() if wrong else b""
        with socket.create_connection(("127.0.0.1", server.port), 10) as stranger:
            stranger.sendall(HANDSHAKE[:-2] + header + b"\r\n")
            answer = stranger.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 401") and answer.endswith(b"key is needed.\n")
    with pytest.raises(InvalidStatus, match="401"):
        PlainClient(server.port, origin="http://page.example")
    shell.client(server.port, "probe-v1 --log-level debug", PLUGRL_API_KEY=KEY).wait()
    shell.client(server.port, "probe-v1 --log-level debug", PLUGRL_API_KEY=f"{KEY}8").wait(1)
    server.stop()
    files = [path for path in shell.folder.rglob("*") if path.is_file()]
    assert {"server.log", "client.log", "server_config.json"} < {path.name for path in files}
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def certify(shell, name):
    line = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name}.pem -keyout {name}.key"
    )
    subprocess.run(line.split(), cwd=shell.folder, check=True, capture_output=True)


@pytest.mark.slow
def test_tls(shell, dummy_port):
    certify(shell, "ours")
    certify(shell, "other")
    # Chunks of 10 MB go one way, and images of 19 MB the other.
    flags = "--tls-cert ours.pem --tls-key ours.key --policy.action-horizon 20000"
    server = shell.server(f"dummy-policy dummy {flags}")
    secure = f"--server-host wss://127.0.0.1:{server.port}"
    cameras = "screen-v1 --num-envs 64 --env.height 224 --env.width 224 --env.keys base wrist"
    with socket.create_connection(("127.0.0.1", server.port), 10) as stalled:
        stalled.sendall(b"\x16\x03\x01\x02\x00\x01")
        trust = ssl.create_default_context(cafile=shell.folder / "ours.pem")
        web = http.client.HTTPSConnection("127.0.0.1", server.port, timeout=5, context=trust)
        with contextlib.closing(web):
            web.request("GET", "/healthz")
            assert web.getresponse().read() == b"OK\n"
        line = f"{cameras} {secure} --tls-ca ours.pem --num-episodes 64 --exp-name c"
        shell.run(f"plugrl-run-env-client {line}")
    assert len(shell.episodes("c")) == 64 and shell.json("c/summary.json")["reconnects"] == 0

    for flags, words in (
        (secure, "--tls-ca takes a certificate"),
        (f"{secure} --tls-ca other.pem", "--tls-ca takes a certificate"),
        (f"--server-port {server.port}", "takes wss://"),
        (f"--server-host wss://127.0.0.1:{dummy_port}", "takes ws://"),
    ):
        line = f"plugrl-run-env-client probe-v1 --connect-timeout 0.5 {flags}"
        assert words in shell.start(line).error()
    assert "Traceback" not in server.stop().err
    mismatched = shell.server("dummy-policy dummy --tls-cert ours.pem --tls-key other.key")
    assert "Cannot load ours.pem with the key in other.key" in mismatched.error()

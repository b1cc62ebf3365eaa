"""Real commands, servers and sockets for the tests. Everything binds loopback."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from plugrl_protocol.codec import pack, unpack

BIN = Path(sys.executable).parent
PLUGINS = Path(__file__).parent / "plugins"
WAIT_S = 90


def until(condition, what="the condition"):
    deadline = time.monotonic() + WAIT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.02)
    return value


class Process:
    def __init__(self, line, folder, number, closed_stdin=False, **env):
        program, *args = shlex.split(line)
        self._files = [folder / f"{number}.{name}" for name in ("out", "err")]
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.popen = subprocess.Popen(
                ["sh", "-c", 'exec "$@" <&-', "sh"] * closed_stdin + [BIN / program, *args],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(PLUGINS)} | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def expect(self, pattern):
        def found():
            has_ended = self.popen.poll() is not None
            match = re.search(pattern, self.out + self.err)
            assert match or not has_ended, f"no {pattern!r} in:\n{self.out}{self.err}"
            return match

        return until(found, pattern)

    @property
    def port(self):
        return int(self.expect(r"listening on \S+:(\d+)")[1])

    def wait(self, code=0):
        assert self.popen.wait(WAIT_S) == code, self.out + self.err
        return self

    def stop(self):
        self.popen.terminate()
        return self.wait(128 + signal.SIGTERM)

    def error(self):
        """The one line with which the command failed."""
        assert self.popen.wait(WAIT_S) > 0, self.out + self.err
        lines = [x for x in self.err.splitlines() if not re.search(r"(episodes|steps)/s", x)]
        assert len(lines) == 1 and lines[0].startswith("error: "), self.err
        return lines[0]

    def has_descendants(self):
        """Whether anything that it started still runs."""
        listing = subprocess.run(["ps", "-Ao", "pgid=,stat="], capture_output=True, text=True)
        rows = (line.split() for line in listing.stdout.splitlines())
        return any(int(group) == self.popen.pid and "Z" not in state for group, state in rows)


class Shell:
    """Runs the installed commands in a folder."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def start(self, line, **env):
        self._started.append(Process(line, self.folder, len(self._started), **env))
        return self._started[-1]

    def run(self, line, **env):
        return self.start(line, **env).wait()

    def server(self, args="dummy-policy dummy", port=0, **env):
        return self.start(f"plugrl-run-server {args} --port {port}", **env)

    def client(self, port, args, **env):
        return self.start(f"plugrl-run-env-client {args} --server-port {port}", **env)

    def path(self, name):
        return self.folder / "runs" / name

    def json(self, name):
        return json.loads(self.path(name).read_text(), parse_constant=pytest.fail)

    def rows(self, name):
        lines = self.path(name).read_text().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    def episodes(self, name, *keys):
        rows = sorted(self.rows(f"{name}/episodes.jsonl"), key=lambda row: row["episode"])
        return [tuple(row[key] for key in keys) for row in rows] if keys else rows

    def has_rows(self, name):
        return self.path(name).exists() and self.path(name).stat().st_size > 0

    def close(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)
            process.popen.wait()


class PlainClient(contextlib.AbstractContextManager):
    """Speaks version 1 with no extension, through the stock websocket client."""

    def __init__(self, port, size=4, **options):
        self.size = size
        self.socket = connect(f"ws://127.0.0.1:{port}", proxy=None, max_size=None, **options)
        self.socket = self.socket.__enter__()
        self.metadata = self.receive()["data"]

    def __exit__(self, *_):
        self.socket.close()

    def receive(self):
        return unpack(self.socket.recv(WAIT_S))

    def observation(self, count, value=0.5):
        states = {"obs": np.full((count, self.size), value)}
        return {"images": {}, "states": states, "text": np.full(count, "task")}

    def send(self, kind, envs, data, **more):
        indices = {"env_indices": np.array(envs), "step_ids": np.zeros(len(envs), np.int64)}
        self.socket.send(pack({"message_type": kind, "data": data} | indices | more))

    def ask(self, envs, value=0.5, **more):
        self.send("infer", envs, self.observation(len(envs), value), **more)

    def infer(self, envs, **more):
        self.ask(envs, **more)
        return self.receive()["data"]["action"]

    def feedback(self, envs, ended=(), reward=1.0):
        data = {
            "obs": self.observation(len(envs)),
            "rewards": np.full(len(envs), reward),
            "terminated": np.isin(envs, ended),
            "truncated": np.zeros(len(envs), bool),
            "info": {},
        }
        self.send("feedback", envs, data)

    def closing(self):
        with pytest.raises(ConnectionClosed) as closed:
            self.socket.recv(WAIT_S)
        return closed.value.rcvd.code, closed.value.rcvd.reason


@contextlib.contextmanager
def stock_server(handler, **options):
    """The stock websocket server. Gives its port."""
    with serve(handler, "127.0.0.1", 0, max_size=None, compression=None, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


def relay(port, features=None, cut_after=(), **options):
    """Stands before a server, hiding all but `features`, and breaking successive connections
    once they have carried `cut_after` answers.
    """
    cuts = iter(cut_after)

    def handler(client):
        limit = next(cuts, None)
        server = connect(f"ws://127.0.0.1:{port}", proxy=None, max_size=None, compression=None)

        def forward():
            with contextlib.suppress(ConnectionClosed):
                for frame in client:
                    server.send(frame)
            server.close()

        with server as server, contextlib.suppress(ConnectionClosed):
            greeting = unpack(server.recv())
            if features is not None:
                greeting["data"]["features"] = list(features)
            client.send(pack(greeting))
            threading.Thread(target=forward, daemon=True).start()
            for count, frame in enumerate(server):
                if count == limit:
                    return client.close(1011, "cut")
                client.send(frame)
            client.close(server.close_code, server.close_reason)
        return None

    return stock_server(handler, **options)

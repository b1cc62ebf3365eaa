"""Both ends of openpi's protocol, on the stock websockets library and none of our code."""

import asyncio
import contextlib
import threading
import time
import traceback
from concurrent.futures import Future

import msgpack
import numpy as np
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def _encode(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    layout = {b"dtype": value.dtype.str, b"shape": value.shape}
    return {b"__ndarray__": True, b"data": value.tobytes(), **layout}


def _decode(fields):
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return fields[b"data"] if b"__npgeneric__" in fields else fields


def _pack(message):
    return msgpack.packb(message, default=_encode)


def _unpack(frame):
    return msgpack.unpackb(frame, object_hook=_decode)


class OpenPiServer(contextlib.AbstractContextManager):
    """Calls `policy` on its event loop, so that it answers no pings meanwhile."""

    def __init__(self, policy, metadata=None, **options):
        self.policy, self.metadata, self.requests = policy, metadata or {}, []
        started = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(started, options)])
        self._thread.start()
        self.port, self._stop = started.result(10)

    def __exit__(self, *_):
        self._stop()
        self._thread.join()

    async def _run(self, started, options):
        def health(connection, request):
            return connection.respond(200, "OK\n") if request.path == "/healthz" else None

        options = {"compression": None, "max_size": None, "process_request": health} | options
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        async with serve(self._answer, "127.0.0.1", 0, close_timeout=1, **options) as server:
            port = server.sockets[0].getsockname()[1]
            started.set_result((port, lambda: loop.call_soon_threadsafe(stopped.set)))
            await stopped.wait()

    async def _answer(self, connection):
        with contextlib.suppress(ConnectionClosed):
            await connection.send(_pack(self.metadata))
            async for frame in connection:
                self.requests.append(request := _unpack(frame))
                began = time.monotonic()
                try:
                    actions = self.policy(request)
                except ConnectionError:
                    return connection.transport.abort()
                except Exception:
                    await connection.send(traceback.format_exc())
                    return await connection.close(1011, "Internal server error.")
                timing = {"infer_ms": 1000 * (time.monotonic() - began)}
                await connection.send(_pack({"actions": actions, "server_timing": timing}))
        return None


class OpenPiClient(contextlib.AbstractContextManager):
    def __init__(self, port):
        self.socket = connect(f"ws://127.0.0.1:{port}", proxy=None, compression=None).__enter__()
        self.metadata = self.receive()

    def __exit__(self, *_):
        self.socket.close()

    def ask(self, observation):
        self.socket.send(_pack(observation))

    def receive(self):
        return _unpack(self.socket.recv(90))

    def actions(self, observation):
        self.ask(observation)
        return self.receive()["actions"]

    def error(self, observation):
        """The text that comes instead of actions, before the close."""
        self.ask(observation)
        text = self.socket.recv(90)
        assert isinstance(text, str)
        with contextlib.suppress(ConnectionClosed):
            self.socket.recv(90)
        assert self.socket.close_code == 1011
        return text

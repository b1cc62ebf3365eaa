"""A network link on loopback, which can delay, limit and cut the connections that cross it."""

import contextlib
import math
import queue
import socket
import threading
import time

HOST = "127.0.0.1"
_PIECE_BYTES, _MOST_PIECES = 2**16, 1024
_QUEUE_S = 0.02
"""How much may wait for the wire, as in a router. Beyond that, the sender is held up."""


class _Wire:
    """One direction of the link, which all connections share."""

    def __init__(self, bits_per_second):
        self._byte_s, self._free_at, self._lock = 8 / bits_per_second, 0.0, threading.Lock()

    def book(self, size):
        """When the last of `size` more bytes will have left."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size * self._byte_s
            return self._free_at


def _sleep_until(moment):
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


class Relay(contextlib.AbstractContextManager):
    """Passes bytes between clients and the server at port `target`, which is None while it is down.

    The delay is half of `round_trip_s` each way, and each way has the whole rate.
    """

    def __init__(self, target=None, round_trip_s=0.0, bits_per_second=math.inf):
        self._listener = socket.create_server((HOST, 0), backlog=128)
        self.port, self.target = self._listener.getsockname()[1], target
        self.first_byte_at = self.last_byte_at = None
        self._delay_s = round_trip_s / 2
        self._up, self._down = _Wire(bits_per_second), _Wire(bits_per_second)
        self._cuts = {}
        """For each socket that is being read, the cuts that are due: shares of its next bytes."""
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not end `accept`.

    @property
    def connections(self):
        return len(self._cuts) // 2

    def cut(self, rng):
        """Break one connection, partway through the next thing that one of its sides sends."""
        place, share = rng.random(2)
        if sources := list(self._cuts.values()):
            sources[int(place * len(sources))].append(share)
        return bool(sources)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._join, args=(client,), daemon=True).start()

    def _join(self, client):
        with client, contextlib.suppress(OSError):
            if port := self.target:
                with socket.create_connection((HOST, port)) as server:
                    back = threading.Thread(target=self._pump, args=(server, client, self._down))
                    back.start()
                    self._pump(client, server, self._up)
                    back.join()

    def _pump(self, source, sink, wire):
        cuts = self._cuts[source] = []
        in_flight = queue.Queue(_MOST_PIECES)
        (delivery := threading.Thread(target=self._deliver, args=(in_flight, sink))).start()
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_PIECE_BYTES):
                self.first_byte_at = self.first_byte_at or time.monotonic()
                is_cut, left_at = bool(cuts), wire.book(len(data))
                piece = data[: int(cuts[0] * len(data))] if is_cut else data
                in_flight.put((left_at + self._delay_s, piece))
                if is_cut:
                    break
                _sleep_until(left_at - _QUEUE_S)
        in_flight.put(None)
        delivery.join()
        del self._cuts[source]
        for side in (source, sink):
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)

    def _deliver(self, in_flight, sink):
        for due_at, piece in iter(in_flight.get, None):
            _sleep_until(due_at)
            with contextlib.suppress(OSError):  # The sink's own reader finds that it has gone.
                sink.sendall(piece)
            self.last_byte_at = time.monotonic()

"""The relay that stands in for a network."""

import socket
import threading
import time

import numpy as np
from tcp_relay import HOST, Relay


def test_bytes_arrive_whole_and_no_sooner_than_the_link_allows():
    data = np.random.default_rng(0).bytes(10**6)
    with (
        socket.create_server((HOST, 0)) as listener,
        Relay(listener.getsockname()[1], round_trip_s=0.1, bits_per_second=80e6) as relay,
        socket.create_connection((HOST, relay.port)) as client,
        listener.accept()[0] as server,
    ):
        began = time.monotonic()
        threading.Thread(target=client.sendall, args=(data,)).start()
        assert server.recv(len(data), socket.MSG_WAITALL) == data
        server.sendall(b"thanks")
        server.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == b"thanks"
        assert time.monotonic() - began >= 0.2

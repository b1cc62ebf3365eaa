"""Our framing, against the stock `websockets` client and server."""

import contextlib
import struct
import threading

import numpy as np
import pytest
from support import stock_server, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from plugrl_env_client.runner.dial import dial, locate
from plugrl_protocol.channel import MAX_MESSAGE_BYTES
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.options import ListenOptions

SIZES = (0, 1, 125, 126, 65535, 65536, 131073, 5_000_000, 3)
MESSAGES = [np.random.default_rng(size).bytes(size) for size in SIZES]


@pytest.fixture
def echo():
    """A server that echoes while its event is set, and is otherwise busy elsewhere."""
    attending, done = threading.Event(), threading.Event()
    board = Switchboard()

    def serve():
        while not done.is_set():
            for channel in board.wait(0.01) if attending.wait(0.01) else ():
                while channel.inbox:
                    board.send(channel, [channel.inbox.popleft()])

    with contextlib.closing(Listener(ListenOptions(port=0))) as listener:
        board.listen(listener.fileno(), listener.accept)
        attending.set()
        (thread := threading.Thread(target=serve)).start()
        yield f"ws://{listener.address}", attending
        done.set()
        thread.join()
        board.close(1001)


def test_a_server_takes_whole_and_fragmented_messages_of_every_size(echo):
    with connect(echo[0], max_size=None, proxy=None) as client:
        for message in MESSAGES:
            client.send(message)
            client.ping()
        client.send([b"in ", b"three ", b"parts"])
        assert [client.recv(10) for _ in range(len(MESSAGES) + 1)] == [*MESSAGES, b"in three parts"]
    assert client.close_code == 1000


def test_a_busy_server_still_accepts_and_answers_pings(echo):
    address, attending = echo
    attending.clear()
    with connect(address, proxy=None) as client:
        client.send(b"kept for later")
        assert client.ping().wait(10)
        attending.set()
        assert client.recv(10) == b"kept for later"


def test_a_message_over_the_limit_is_refused_by_its_header(echo):
    with connect(echo[0], proxy=None) as client:
        client.socket.sendall(struct.pack("!BBQ4x", 0x82, 0xFF, MAX_MESSAGE_BYTES + 1))
        with pytest.raises(
            ConnectionClosed, match=f"1009.*{MAX_MESSAGE_BYTES:,}.*--max-message-mib"
        ):
            client.recv(10)


def test_a_client_exchanges_every_size_and_learns_why_it_was_closed():
    def handler(socket):
        socket.send(b"hello")
        for _ in MESSAGES:
            socket.send(socket.recv())
        socket.send(["te", "xt"])
        socket.close(1001, "why")

    board = Switchboard()
    with stock_server(handler) as port:
        channel = dial(board, locate("0.0.0.0", port), 10, lambda: None)
        board.send(channel, MESSAGES)
        until(lambda: board.wait(0.1) is not None and channel.finished)
        board.close(1000)
    assert list(channel.inbox) == [b"hello", *MESSAGES, "text"]
    assert channel.protocol.close_rcvd.reason == "why"

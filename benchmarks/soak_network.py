"""The clients of `soak.py` that send garbage."""

import struct

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from plugrl_protocol import plain
from plugrl_protocol.codec import pack
from plugrl_protocol.messages import Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows

HOST = "127.0.0.1"
WAIT_S = 60


def _garbage(rng):
    """What a connection may send. A mark of zeros shows if any of it is learnt from."""
    rows, zero = Rows.span(0, 1), np.zeros(1, np.int64)

    def observation(*position):
        return Observation({}, {"position": np.array([position]), "mark": np.zeros((1, 4))})

    def infer(*position):
        fresh = Fresh(zero, observation(*position), zero, None)
        return plain.encode_step(None, Infer(rows, fresh, zero), ())[0]

    def feedback(reward, *position):
        message = Feedback(rows, observation(*position), np.array([reward]), 1, None, zero)
        return plain.encode_feedback(message, ())

    sound = infer(0.5, 0.5)
    vast = {b"__ndarray__": True, b"data": b"", b"dtype": "<f8", b"shape": [2**20, 2**20]}
    return [
        [rng.bytes(2 ** rng.integers(21))],
        ["text"],
        [b"\x91" * 100_000],
        [sound[: rng.integers(len(sound))]],
        [pack({"message_type": "infer", "data": {}, "env_indices": vast, "step_ids": zero})],
        [infer(np.nan, 0.5)],
        [infer(0.5, 0.5, 0.5)],
        [feedback(1.0, 0.5, 0.5)],
        [sound, feedback(np.nan, 0.5, 0.5)],
        [sound, feedback(1e30, 0.5, 0.5)],
        [sound, feedback(1.0, np.inf, 0.5)],
        [sound, None],
    ]


def send_garbage(port, rng):
    """Returns whether the server closed the connection in good order, as it should."""
    kinds = _garbage(rng)
    url = f"ws://{HOST}:{port}"
    with connect(url, proxy=None, compression=None, open_timeout=WAIT_S) as websocket:
        try:
            for message in kinds[rng.integers(len(kinds))]:
                websocket.recv(WAIT_S)
                if message is None:  # The header of a frame of a terabyte.
                    websocket.socket.sendall(struct.pack("!BBQ4x", 0x82, 0xFF, 2**40))
                else:
                    websocket.send(message)
            while isinstance(websocket.recv(WAIT_S), str):
                pass  # A refusal says why in a text frame.
        except ConnectionClosed as closed:
            return closed.rcvd is not None and closed.rcvd.code != 1011
        except TimeoutError:
            pass
    return False

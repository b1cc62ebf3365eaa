"""Addresses and socket options that both ends use."""

import socket
from dataclasses import dataclass

from plugrl_protocol.common.flags import require_between


@dataclass(kw_only=True)
class PeerOptions:
    peer_timeout: int = 120
    """Seconds after which a peer whose machine answers nothing counts as gone."""

    def __post_init__(self) -> None:
        require_between(2, 10**5, self, "peer_timeout")


def tune(connection: socket.socket, peer_timeout: int) -> None:
    """Send at once, and notice when the peer's machine has vanished.

    The peer's kernel answers these probes, so a long env step or update never trips them.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = max(peer_timeout // 6, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": pause,
        "TCP_KEEPINTVL": pause,
        "TCP_KEEPCNT": 5,
        "TCP_USER_TIMEOUT": 1000 * peer_timeout,  # No probes are sent while data is in flight.
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

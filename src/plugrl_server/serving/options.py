"""Where a server listens, and how much it takes from its clients. Each field is a flag."""

import os
from dataclasses import dataclass
from pathlib import Path

from plugrl_protocol.common.flags import require_at_least, require_between
from plugrl_protocol.common.tcp import PeerOptions
from plugrl_protocol.errors import PlugRLError


@dataclass(kw_only=True)
class Limits:
    max_message_mib: int = 1024
    """The largest message, and the most that one connection's observations or actions may take."""
    max_buffered_mib: int | None = None
    """The most held for all connections together. By default a quarter of the machine's memory."""
    max_connections: int = 4096
    """The most at once."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "max_message_mib", "max_buffered_mib", "max_connections")

    @property
    def message_bytes(self) -> int:
        return self.max_message_mib << 20

    @property
    def buffered_bytes(self) -> int:
        quarter = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
        return quarter if self.max_buffered_mib is None else self.max_buffered_mib << 20


@dataclass(kw_only=True)
class ListenOptions(PeerOptions, Limits):
    host: str = "127.0.0.1"
    """Any but a loopback address needs PLUGRL_API_KEY or --allow-unauthenticated."""
    port: int = 8000
    """0 picks a free one."""
    allow_unauthenticated: bool = False
    """Let whoever can reach the port connect."""
    tls_cert: Path | None = None
    """Serve wss:// with this PEM certificate, followed by its chain."""
    tls_key: Path | None = None
    """The certificate's private key, unless that is in the same file."""

    def __post_init__(self) -> None:
        PeerOptions.__post_init__(self)
        Limits.__post_init__(self)
        require_between(0, 65535, self, "port")
        if self.tls_key and not self.tls_cert:
            raise PlugRLError("--tls-key needs --tls-cert")

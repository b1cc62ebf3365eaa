"""The listening socket, and who may open a websocket on it."""

import contextlib
import errno
import hmac
import ipaddress
import os
import socket
from http import HTTPStatus

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from plugrl_protocol.channel import MAX_MESSAGE_BYTES, Channel
from plugrl_protocol.common import tcp
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import API_KEY_VARIABLE


class Listener:
    def __init__(self, host: str, port: int, allow_unauthenticated: bool = False) -> None:
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            is_local = ipaddress.ip_address(address[0]).is_loopback
            if not (is_local or self._key or allow_unauthenticated):
                raise PlugRLError(
                    f"Other machines can reach {host}; set {API_KEY_VARIABLE} on both sides, "
                    "or pass --allow-unauthenticated"
                )
            self._socket = socket.create_server(address, family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                problem = "the port is in use; stop what uses it or choose another --port"
            else:
                problem = str(error)
            raise PlugRLError(
                f"Cannot listen on {tcp.host_and_port(host, port)}: {problem}"
            ) from None
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.address = tcp.host_and_port(host.strip("[]"), self.port)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> Channel | None:
        try:
            connection, _ = self._socket.accept()
            tcp.tune(connection)
        except OSError:
            return None  # The peer gave up first.
        protocol = ServerProtocol(max_size=MAX_MESSAGE_BYTES)
        return Channel(
            connection, protocol, lambda r: protocol.send_response(self._reply(protocol, r))
        )

    def close(self) -> None:
        self._socket.close()

    def _reply(self, protocol: ServerProtocol, request: Request) -> Response:
        headers = request.headers
        if request.path == "/healthz" and "Upgrade" not in headers:
            return protocol.reject(HTTPStatus.OK, "OK\n")
        if self._key:
            # A web page cannot set this header, so it never gets past.
            given = ",".join(headers.get_all("Authorization")).encode(errors="replace")
            if not hmac.compare_digest(given, f"Api-Key {self._key}".encode()):
                return protocol.reject(HTTPStatus.UNAUTHORIZED, "A valid API key is needed.\n")
        elif not all(map(self._is_own, headers.get_all("Origin"))):
            return protocol.reject(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        return protocol.accept(request)

    def _is_own(self, origin: str) -> bool:
        """Some client libraries give the server's own address as their origin. No page has it.

        Only loopback counts: a page's owner could serve from that port elsewhere.
        """
        host, _, port = origin.partition("://")[2].rpartition(":")
        with contextlib.suppress(ValueError):
            is_local = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
            return is_local and int(port) == self.port
        return False

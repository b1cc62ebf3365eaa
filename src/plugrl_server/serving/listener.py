"""The listening socket, and who may open a websocket on it."""

import contextlib
import errno
import hmac
import ipaddress
import os
import resource
import socket
import ssl
from http import HTTPStatus

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from plugrl_protocol.channel import SILENT, Channel
from plugrl_protocol.common import tcp
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import API_KEY_VARIABLE
from plugrl_protocol.switchboard import MOST_PENDING
from plugrl_server.serving.options import ListenOptions

_SPARE_FILES = 64


def _tls_context(options: ListenOptions) -> ssl.SSLContext | None:
    if options.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except OSError as error:
        raise PlugRLError(
            f"Cannot load {options.tls_cert} with the key in {options.tls_key or options.tls_cert} "
            f"({error}); --tls-cert and --tls-key take matching PEM files, without a passphrase"
        ) from None
    return context


class Listener:
    def __init__(self, options: ListenOptions) -> None:
        self._options, host, port = options, options.host, options.port
        self._tls = _tls_context(options)
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PlugRLError(f"{API_KEY_VARIABLE} must be printable ASCII")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            is_local = ipaddress.ip_address(address[0]).is_loopback
            if not (is_local or self._key or options.allow_unauthenticated):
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
        # The usual limit of 1024 files would let connections crowd out a checkpoint.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = options.max_connections + 2 * MOST_PENDING
        files = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        self._last_fileno = files - _SPARE_FILES
        self.port: int = self._socket.getsockname()[1]
        self.address = tcp.host_and_port(host.strip("[]"), self.port)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> Channel | None:
        try:
            connection, _ = self._socket.accept()
            if connection.fileno() > self._last_fileno:
                connection.close()
                return None
            tcp.tune(connection, self._options.peer_timeout)
            if self._tls:  # The first reads do the handshake, so a slow one holds up nobody.
                connection.setblocking(False)
                connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        except OSError:
            return None  # The peer gave up first.
        limit = self._options.message_bytes
        protocol = ServerProtocol(max_size=limit, logger=SILENT)
        return Channel(
            connection, protocol, lambda r: protocol.send_response(self._reply(protocol, r)), limit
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

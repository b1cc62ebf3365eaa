"""Opens a websocket to a server, or says why it cannot."""

import logging
import os
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.uri import WebSocketURI, parse_uri

from plugrl_protocol.channel import MAX_MESSAGE_BYTES, SILENT, Channel
from plugrl_protocol.common import tcp
from plugrl_protocol.errors import PlugRLError, printable
from plugrl_protocol.messages import API_KEY_VARIABLE
from plugrl_protocol.switchboard import Switchboard

_log = logging.getLogger(__name__)
_HOW_TO_START = "`plugrl-run-server dummy-policy default dummy default`"
_THIS_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def locate(host: str, port: int) -> WebSocketURI:
    try:
        url = host if "://" in host else f"ws://{tcp.host_and_port(host.strip('[]'), port)}"
        uri = parse_uri(url)
        uri.host.encode("idna")
        if urlsplit(url).port is None and not uri.secure:
            uri.port = port
    except (InvalidURI, ValueError):
        raise PlugRLError(
            f"--server-host must be a name, an IP address or a ws:// or wss:// URL, not {host!r}"
        ) from None
    uri.host = _THIS_MACHINE.get(uri.host, uri.host)
    return uri


def dial(
    board: Switchboard,
    uri: WebSocketURI,
    timeout: float,
    on_wait: Callable[[], None],
    tls_ca: Path | None = None,
    peer_timeout: int = tcp.PeerOptions.peer_timeout,
) -> Channel:
    """Keep trying for `timeout` seconds. The server's first message is in the channel's inbox."""
    where = tcp.host_and_port(uri.host, uri.port)
    deadline, pause, has_said = time.monotonic() + timeout, 0.02, False
    tls = _trusting(tls_ca) if uri.secure else None
    while True:
        try:
            channel = _open(uri, min(max(deadline - time.monotonic(), 0.1), 5), tls, peer_timeout)
        except ssl.SSLCertVerificationError as error:
            raise PlugRLError(
                f"TLS with {where} failed: {error.verify_message}; "
                "--tls-ca takes a certificate to trust, which must name that host"
            ) from None
        except ssl.SSLEOFError:  # As when a server is killed.
            problem = "it broke off TLS; one without --tls-cert takes ws://"
        except ssl.SSLError as error:
            raise PlugRLError(
                f"TLS with {where} failed: {error}; a server without --tls-cert takes ws://"
            ) from None
        except OSError as error:
            problem = error.strerror or str(error)
        else:
            board.add(channel)
            silent_at = max(deadline, time.monotonic() + 1)  # The last try may answer too.
            while not (channel.inbox or channel.finished):
                _check_handshake(channel, where)
                if time.monotonic() > silent_at:
                    raise PlugRLError(
                        f"{where} accepted the connection but said nothing within {timeout:g} s"
                    )
                board.wait(0.1)
                on_wait()
            if channel.inbox:
                return channel
            _check_handshake(channel, where)
            problem = "it closed the connection" + "; one with --tls-cert takes wss://" * (not tls)
        if time.monotonic() >= deadline:
            raise PlugRLError(
                f"No server at {where} after {timeout:g} s ({problem}); check --server-host and "
                f"--server-port, or start one with {_HOW_TO_START}"
            )
        if not has_said and pause >= 0.3:
            _log.info("Waiting for a server at %s. Start one with %s", where, _HOW_TO_START)
            has_said = True
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
        on_wait()


def _trusting(tls_ca: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=tls_ca)
    except OSError as error:
        raise PlugRLError(f"Cannot read --tls-ca {tls_ca}: {error}") from None


def _open(
    uri: WebSocketURI, timeout: float, tls: ssl.SSLContext | None, peer_timeout: int
) -> Channel:
    connection = socket.create_connection((uri.host, uri.port), timeout)
    tcp.tune(connection, peer_timeout)
    if tls:
        connection = tls.wrap_socket(connection, server_hostname=uri.host)
    protocol = ClientProtocol(uri, max_size=MAX_MESSAGE_BYTES, logger=SILENT)
    request = protocol.connect()
    if key := os.environ.get(API_KEY_VARIABLE, "").strip():
        if not (key.isascii() and key.isprintable()):
            raise PlugRLError(f"{API_KEY_VARIABLE} must be printable ASCII")
        request.headers["Authorization"] = f"Api-Key {key}"
    protocol.send_request(request)
    return Channel(connection, protocol)


def _check_handshake(channel: Channel, where: str) -> None:
    """Raise if the handshake failed in a way that trying again will not mend."""
    error, response = channel.protocol.handshake_exc, channel.response
    if error is None or (response is not None and response.status_code >= 500):
        return
    if response is not None and response.status_code == 401:
        raise PlugRLError(f"{where} refused the API key; set {API_KEY_VARIABLE} to the server's")
    if not isinstance(error.__cause__, EOFError):
        raise PlugRLError(f"{where} is not a PlugRL server: {printable(str(error))}")

"""The check of a server. It reads the greeting and sends pings, so it joins no run."""

import contextlib
import http.client
import os
import statistics
import time
from collections.abc import Iterator

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.uri import WebSocketURI

from plugrl.doctor.findings import Finding, quoted
from plugrl_env_client.runner.dial import dial, locate
from plugrl_protocol import plain
from plugrl_protocol.common import tcp
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.messages import API_KEY_VARIABLE, NORMAL, OPENPI, PROTOCOL_VERSION
from plugrl_protocol.switchboard import Switchboard

_NAME, _WORK = ("server", "server_version"), ("policy", "algorithm", "device")
_PINGS, _PINGING_S, _REPLY_S = 20, 1.0, 2.0


def check_server(host: str, port: int, timeout: float) -> Iterator[Finding]:
    uri = locate(host, port)
    where = tcp.host_and_port(uri.host, uri.port)
    board = Switchboard()
    try:
        greeting = dial(board, uri, timeout, lambda: None).inbox.popleft()
    except PlugRLError:
        # A server greets nobody while it starts, but it still answers both of these.
        if not (_is_healthy(uri) and (trip := _round_trip_ms(uri))):
            raise
        about, what = None, f"is busy: no greeting within --connect-timeout, {timeout:g} s"
    else:
        about, trip = _read(greeting, where), _round_trip_ms(uri)
        name = " ".join(about[key] for key in _NAME if key in about) or "a server"
        name = "an openpi server" if name == OPENPI else name
        what = ", ".join([f"is {name}", *(f"{key} {about[key]}" for key in _WORK if key in about)])
    finally:
        board.close(NORMAL)
    timing = f"round trip {trip:.2f} ms" if trip else f"no reply to a ping in {_REPLY_S:g} s"
    facts = {"address": where, "metadata": about, "round_trip_ms": trip}
    is_well = about is not None and trip is not None
    yield Finding("server", "ok" if is_well else "warning", f"{where} {what}; {timing}", facts)


def _read(greeting: bytes | str, where: str) -> dict[str, str]:
    try:
        if isinstance(greeting, str):
            raise ProtocolError(f"it says: {greeting}")
        metadata = plain.decode_metadata(greeting)
    except ProtocolError as error:
        raise PlugRLError(f"{where} does not speak PlugRL's protocol: {error}") from None
    if (version := metadata.get("protocol_version")) not in (None, PROTOCOL_VERSION):
        raise PlugRLError(f"{where} speaks protocol {version}, not {PROTOCOL_VERSION}")
    return {key: quoted(metadata[key]) for key in _NAME + _WORK if key in metadata}


def _is_healthy(uri: WebSocketURI) -> bool:
    kind = http.client.HTTPSConnection if uri.secure else http.client.HTTPConnection
    with contextlib.closing(kind(uri.host, uri.port, timeout=_REPLY_S)) as connection:
        try:
            connection.request("GET", "/healthz")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _round_trip_ms(uri: WebSocketURI) -> float | None:
    """The median, through the stock client, which matches each pong to its ping."""
    where = tcp.host_and_port(uri.host, uri.port)
    url = f"{'wss' if uri.secure else 'ws'}://{where}{uri.resource_name}"
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Api-Key {key}"} if key else {}
    times: list[float] = []
    with (
        contextlib.suppress(OSError, WebSocketException),
        connect(
            url, proxy=None, additional_headers=headers, open_timeout=_REPLY_S, close_timeout=0.5
        ) as connection,
    ):
        while len(times) < _PINGS and sum(times) < _PINGING_S:
            began = time.perf_counter()
            if not connection.ping().wait(_REPLY_S):
                break
            times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times) if times else None

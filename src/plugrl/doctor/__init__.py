"""`plugrl doctor`."""

import contextlib
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import tyro

from plugrl.doctor.findings import Finding, without_key
from plugrl.doctor.probes import Probe, run_probes
from plugrl_protocol.common.command import Signals, UsageError, parse
from plugrl_protocol.common.console import show
from plugrl_protocol.common.flags import require_between, require_positive
from plugrl_protocol.common.json_files import FORMAT_VERSION, json_encoder
from plugrl_protocol.errors import PlugRLError

_ON_SYNC = "`uv sync` removes the extras that it is not given, so name all that you want."


@dataclass
class DoctorFlags:
    """Check this machine, and whether a server answers. Exits with 1 if there is a fault."""

    address: tyro.conf.Positional[str | None] = None
    """A server to try: HOST, HOST:PORT, or a ws:// or wss:// URL."""
    server_host: str | None = None
    """The same as on the client, in place of an address."""
    server_port: int | None = None
    """8000, unless the address has a port of its own."""
    tls_ca: Path | None = None
    """For wss://, trust this PEM file of certificates."""
    connect_timeout: float = 3
    """Seconds to wait for the server."""
    timeout: float = 30
    """Seconds after which a check counts as hung."""
    json: bool = False
    """Print one JSON object instead."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout", "connect_timeout")
        require_between(1, 65535, self, "server_port")
        if self.address is not None and self.server_host is not None:
            raise UsageError("Give either an address or --server-host")


def doctor(args: Sequence[str]) -> None:
    flags = parse(DoctorFlags, args, "plugrl doctor")
    probes = [
        Probe("packages", "installed:check_packages", flags.timeout),
        Probe("envs", "installed:check_families", flags.timeout),
        Probe("opengl", "media:check_opengl", flags.timeout),
        Probe("ffmpeg", "media:check_ffmpeg", flags.timeout),
        Probe("gpu", "compute:check_gpu", flags.timeout),
        Probe("jax", "compute:check_jax", flags.timeout),
    ]
    if server := _server_of(flags):
        if flags.tls_ca:  # For the probe's process, in which three clients need it.
            os.environ["SSL_CERT_FILE"] = str(flags.tls_ca.resolve(strict=True))
        limit = flags.timeout + flags.connect_timeout
        probes.append(
            Probe("server", "remote:check_server", limit, (*server, flags.connect_timeout))
        )
    with Signals().held() as signals:
        findings = run_probes(probes, signals)
    faults = [finding.name for finding in findings if finding.status == "fault"]
    if flags.json:
        content = {"format_version": FORMAT_VERSION, "ok": not faults, "checks": findings}
        show(msgspec.json.format(json_encoder.encode(content)).decode())
    else:
        show(_as_text(findings, faults))
    if faults:
        sys.exit(1)


def _server_of(flags: DoctorFlags) -> tuple[str, int] | None:
    """The host and the port, as the client takes them."""
    host = flags.server_host if flags.address is None else flags.address
    if host is None and flags.server_port is None:
        return None
    from plugrl_env_client.runner.dial import locate

    given = host = "127.0.0.1" if host is None else host
    if re.fullmatch(r"(\[.*\]|[^:]*):[^:/]*", host):
        host = f"ws://{host}"
    with contextlib.suppress(PlugRLError):
        locate(host, port := flags.server_port or 8000)
        if "://" not in host or urlsplit(host).port != 0:  # Port 0 would be taken for 80.
            return host, port
    raise UsageError(
        f"An address is HOST, HOST:PORT, or a ws:// or wss:// URL, not {without_key(given)!r}"
    )


def _as_text(findings: list[Finding], faults: list[str]) -> str:
    width = max(len(finding.name) for finding in findings)
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    lines = []
    for finding in findings:
        status = finding.status if finding.status in ("ok", "missing") else finding.status.upper()
        head = f"{status:<8}{finding.name:<{width}}  "
        room = max(columns - len(head), 20)
        parts = textwrap.wrap(finding.detail, room, break_long_words=False, break_on_hyphens=False)
        lines.append(head + f"\n{' ' * len(head)}".join(parts))
    if any("uv sync" in finding.detail for finding in findings):
        lines.append(_ON_SYNC)
    lines.append(f"Faults: {', '.join(faults)}" if faults else "No faults.")
    return "\n".join(lines)

"""Joins or starts a Ray cluster, and checks that a run can use it."""

import contextlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from plugrl_env_client.config import LOCAL_CLUSTER, ClientConfig
from plugrl_env_client.runner.dial import locate
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.processes import exported
from plugrl_protocol.errors import PlugRLError

# Under `uv run`, Ray would upload the whole working directory, and install from it on each node.
_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, this keeps Ray to loopback on any system. Whoever reaches Ray can run code.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_KNOCK_S = 10


@contextlib.contextmanager
def joined(address: str, signals: Signals) -> Iterator[None]:
    is_local = address == LOCAL_CLUSTER
    with exported(_VARIABLES | (_LOOPBACK_ONLY if is_local else {})):
        import ray

        if ray.is_initialized():
            raise PlugRLError("This program has already joined Ray; call ray.shutdown() first")
        try:
            with signals.impatient():
                _join(address)
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address not in (LOCAL_CLUSTER, "auto"):  # Ray itself would try for many minutes.
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _KNOCK_S).close()
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
    except Exception as error:
        if address == LOCAL_CLUSTER:
            raise PlugRLError(f"Cannot start Ray: {gist(error)}") from None
        raise PlugRLError(
            f"Cannot join Ray at {address} ({gist(error)}); --ray-address takes the head's "
            "HOST:PORT, and this machine must be one of its nodes"
        ) from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit with rows unwritten.


def gist(error: BaseException) -> str:
    """Ray's messages are whole tracebacks."""
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def own_address() -> str:
    """That by which the other nodes know this machine."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    return str(next(node for node in _nodes() if node["NodeID"] == here)["NodeManagerAddress"])


def require_reachable_server(config: ClientConfig[Any]) -> None:
    host, here = locate(config.server_host, config.server_port).host, own_address()
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if is_loopback and host != here and any(x["NodeManagerAddress"] != here for x in _nodes()):
        raise PlugRLError(
            f"On another node, --server-host {config.server_host} would mean that node; "
            f"give an address of the server that all nodes reach (this machine's is {here})"
        )


def room_for(config: ClientConfig[Any]) -> int:
    """How many workers the nodes would hold if nothing else ran."""
    wanted = {"CPU": config.ray_cpus, "GPU": config.ray_gpus}
    return sum(
        min(int(node["Resources"].get(kind, 0) / x + 1e-6) for kind, x in wanted.items() if x)
        for node in _nodes()
    )


def shortage(config: ClientConfig[Any]) -> str:
    room = room_for(config)
    sizes = f"--ray-cpus {config.ray_cpus:g} and --ray-gpus {config.ray_gpus:g}"
    if not room:
        return f"no node can hold a worker with {sizes}; ask for less"
    if room < config.num_procs:
        return f"the nodes hold {room} of {config.num_procs} workers with {sizes}; ask for less"
    return "other work holds the nodes, or they are slow to start it; see `ray status`"

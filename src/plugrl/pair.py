"""Runs a server and a client from one command, joined by a websocket on a free port."""

import ctypes
import dataclasses
import os
import secrets
import sys
from typing import Any, TypeVar

from plugrl_env_client.config import LOCAL_CLUSTER, ClientConfig
from plugrl_env_client.utils.registration import Family
from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.processes import Children, Crash, Post, exported
from plugrl_protocol.messages import API_KEY_VARIABLE
from plugrl_server.config import ServerConfig
from plugrl_server.main import run_for_roster

_Config = TypeVar("_Config")
# Long enough for a compilation to end and a checkpoint to be written.
_GRACE_S = 60
_SERVER = "The server"


def share_of(config_class: type[_Config], flags: Any, **more: Any) -> _Config:
    """One side's config, from the fields of the same names in a command's own."""
    names = {field.name for field in dataclasses.fields(config_class)}  # type: ignore[arg-type]
    return config_class(**{k: v for k, v in vars(flags).items() if k in names} | more)


def run_pair(server: ServerConfig[Any, Any], family: Family, client: ClientConfig[Any]) -> None:
    """Until both have ended. A server that does not train is ended when its client is."""
    # Only the two children know it, so no other client can join the run or upset its quotas.
    key = exported({API_KEY_VARIABLE: secrets.token_urlsafe()})
    with key, Signals().held() as signals, Children(signals, _GRACE_S, outlast=True) as children:
        if client.ray_address not in (None, LOCAL_CLUSTER):
            # In a child, as Ray's threads would make the client's fork unsafe.
            children.start("The search for Ray", "fork", _find_address, client.ray_address)
            for message in children.messages():
                if isinstance(message, Crash):
                    raise message.error()
                server.host = client.server_host = message
        # A fork saves its imports, but JAX may not survive what a user's own code has started.
        is_clean = family.is_built_in and "jax" not in sys.modules and not has_loaded_cuda()
        method = "fork" if is_clean else "spawn"
        children.start(_SERVER, method, run_for_roster, server, client.num_procs)
        for message in children.messages():
            if isinstance(message, Crash):
                children.end_all(message.error())
            elif isinstance(message, int):
                client.server_port = message
                # It only starts workers and writes files, so a fork is safe, and saves its imports.
                children.start("The client", "fork", _play, family, client, server.algo.trains)
            elif not server.algo.trains:
                children.dismiss(_SERVER)


def has_loaded_cuda() -> bool:
    """As a plugin or a calling program may have, after which a fork cannot use the GPU."""
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _find_address(ray_address: str, signals: Signals, post: Post) -> None:
    from plugrl_env_client.runner.cluster.joining import joined, own_address

    with joined(ray_address, signals):
        post(own_address())


def _play(
    family: Family, config: ClientConfig[Any], quiet: bool, signals: Signals, post: Post
) -> None:
    from plugrl_env_client.runner.client import run_client

    run_client(family, config, signals, quiet)
    post("done")

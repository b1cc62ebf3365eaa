"""Checks of the GPU and of JAX."""

import logging
import logging.handlers
import os
import sys
from collections.abc import Iterator
from typing import Any

from plugrl.doctor.findings import Finding, quoted
from plugrl_protocol.common.console import route_logs
from plugrl_protocol.common.run_folder import versions_of
from plugrl_protocol.errors import PlugRLError
from plugrl_server.algorithm.configs import EvalConfig
from plugrl_server.device import missing_jax, start_jax
from plugrl_server.diagnosis import cuda_builds, find_nvidia
from plugrl_server.policy.configs import NetworkConfig


def check_gpu() -> Iterator[Finding]:
    nvidia = find_nvidia()
    facts = {"cards": nvidia.cards, "driver": nvidia.driver, "cuda_builds": cuda_builds()}
    if nvidia.problem:
        yield Finding("gpu", "warning", quoted(nvidia.problem), facts)
    elif nvidia.cards:
        yield Finding("gpu", "ok", quoted(nvidia), facts)
    else:
        yield Finding("gpu", "missing", "no NVIDIA card", facts)


def check_jax() -> Iterator[Finding]:
    """Starts JAX as a server does, and so has the same errors and warnings."""
    if missing_jax():
        install = f"uv sync --extra {'cuda' if find_nvidia().cards else 'server'}"
        if sys.version_info < (3, 11):
            install += " --python 3.11"
        yield Finding("jax", "missing", install, {"install": install})
        return
    route_logs("warning", heard := logging.handlers.BufferingHandler(sys.maxsize))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # The compiler is under test too.
    device = start_jax(NetworkConfig(), repeatable=False, algo=EvalConfig())

    import jax
    import numpy as np

    def half_square(row: Any) -> Any:
        return row @ row / 2

    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    gradients = np.asarray(jax.jit(jax.vmap(jax.grad(half_square)))(rows))
    if not np.allclose(gradients, rows):
        raise PlugRLError(f"On {device}, a gradient is {gradients.tolist()}, not {rows.tolist()}")
    devices = [f"{found.platform}:{found.id}" for found in jax.devices()]
    versions = versions_of(("jax", "jaxlib", "optax"))
    facts = {"device": device, "devices": devices, "versions": versions}
    where = device if len(devices) == 1 else f"the first of {device}"
    detail = f"{jax.__version__} ran grad, jit and vmap on {where}"
    warnings = [quoted(record.getMessage()) for record in heard.buffer]
    yield Finding("jax", "warning" if warnings else "ok", ". ".join([detail, *warnings]), facts)

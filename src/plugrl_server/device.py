"""Starts JAX on the right device, with the settings that serving needs."""

import contextlib
import logging
import logging.handlers
import os
import sys
from pathlib import Path
from typing import Any

from plugrl_protocol.common.processes import exported, usable_cores
from plugrl_protocol.errors import PlugRLError, missing_extra
from plugrl_server import diagnosis
from plugrl_server.algorithm.configs import AlgorithmConfig
from plugrl_server.policy.configs import NetworkConfig

_log = logging.getLogger(__name__)
_CACHE_BYTES = 2**29
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def require_jax(config: NetworkConfig) -> None:
    user = "This command" if config.name == NetworkConfig.name else config.name
    if need := missing_jax():
        raise PlugRLError(f"{user} needs {need}")


def missing_jax() -> str | None:
    """What must be installed before JAX can start, if anything."""
    if sys.version_info < (3, 11):
        return "JAX, and so Python 3.11 or later"
    reason = missing_extra("server", ("jax", "optax", "safetensors"))
    return reason and f"the server extra: {reason}"


def reserve_no_memory() -> None:
    # JAX reads an empty value as unset, and then takes three quarters of the GPU.
    os.environ[_PREALLOCATE] = os.getenv(_PREALLOCATE) or "false"


def cpu_layout(config: NetworkConfig, algo: AlgorithmConfig) -> tuple[int, int]:
    """The devices that JAX should make of the CPU, and the threads that split an operation.

    Threads split each matrix product, which pays only for large ones. For those of middle size,
    two devices do better, as each takes half of the rows through a whole gradient step.
    """
    if threads := config.cpu_threads or os.getenv("PJRT_NPROC"):
        return 1, int(threads)
    cores, rows = usable_cores(), getattr(algo, "batch_size", 0)
    width = max(config.hidden_dims or algo.usual_hidden_dims or config.usual_hidden_dims or (64,))
    product, half = rows * width**2, max(1, cores // 2)
    if rows and config.image_keys:
        return 1, cores
    if cores > 1 and 2**24 < product * algo.shared_products <= 2**27:
        return 2, half
    return 1, cores if product >= 2**22 else half


def start_jax(config: NetworkConfig, repeatable: bool, algo: AlgorithmConfig) -> str:
    """Returns the device's name."""
    reserve_no_memory()
    cpu_devices, threads = cpu_layout(config, algo)
    flags = [
        "--xla_cpu_prefer_vector_width=512",
        *["--xla_gpu_deterministic_ops=true"] * repeatable,
    ]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.getenv("XLA_FLAGS", "")])

    diagnosis.check_versions(with_cuda=config.device != "cpu")
    try:
        import jax
    except Exception as error:
        raise diagnosis.broken_import(_one_line(error)) from error

    # Handing a small call to another thread takes longer than running it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (cache := _private_cache()):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if config.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    is_chosen = "device_count" in os.environ["XLA_FLAGS"] or "JAX_NUM_CPU_DEVICES" in os.environ
    if splits := cpu_devices > 1 and not is_chosen:
        with contextlib.suppress(RuntimeError):  # A plugin has started JAX, which will do too.
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    with exported({"PJRT_NPROC": str(threads)}):
        device = _open_device(config.device)
    is_cpu, count = device.platform == "cpu", jax.local_device_count()
    name = "cpu" if is_cpu else f"{device.platform} ({device.device_kind})"
    return name if count == 1 or (is_cpu and splits) else f"{count} x {name}"


def _open_device(wanted: str) -> Any:
    import jax

    # When a plugin fails, JAX only logs why, with a traceback, and carries on with the CPU.
    logger, heard = logging.getLogger("jax"), logging.handlers.BufferingHandler(sys.maxsize)
    heard.setLevel(logging.WARNING)
    logger.addHandler(heard)
    device, causes = None, []
    try:
        device = jax.devices()[0]
    except Exception as error:  # Also a bare assertion, if no backend in JAX_PLATFORMS exists.
        causes.append(_one_line(error) or f"JAX_PLATFORMS is {os.getenv('JAX_PLATFORMS')}")
    finally:
        logger.removeHandler(heard)
    causes[:0] = [_one_line(r.exc_info[1]) for r in heard.buffer if r.exc_info and r.exc_info[1]]

    platform, is_required = device and device.platform, wanted in ("cuda", "gpu")
    warnings = [record.getMessage() for record in heard.buffer]
    if wanted == "cpu":
        warnings = []
    elif platform != "gpu" and (is_required or platform in (None, "cpu")):
        advice = diagnosis.explain_no_gpu(is_required, causes[0] if causes else None)
        warnings = [advice] if advice else warnings
    if device is None:
        raise PlugRLError(f"JAX cannot start: {causes[-1]}")
    for warning in warnings:
        _log.warning("%s", warning)
    return device


def _one_line(error: BaseException) -> str:
    below = f" {_one_line(error.__cause__)}" if error.__cause__ else ""
    return " ".join(str(error).split()) + below


def _private_cache() -> Path | None:
    """Whoever can write to the cache can run code, so it must be this user's alone."""
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "plugrl" / "jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        folder.chmod(0o700)
    except OSError as error:
        _log.warning("Not keeping compiled code in %s: %s", folder, error)
        return None
    return folder

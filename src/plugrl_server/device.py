"""Starts JAX on the right device, with the settings that serving needs."""

import importlib.metadata
import logging
import os
import sys
from pathlib import Path

from plugrl_protocol.common.processes import usable_cores
from plugrl_protocol.errors import PlugRLError, missing_extra
from plugrl_server.policy.configs import NetworkConfig

_log = logging.getLogger(__name__)
_CACHE_BYTES = 2**29


def require_jax(config: NetworkConfig) -> None:
    user = "This command" if config.name == NetworkConfig.name else config.name
    if sys.version_info < (3, 11):
        raise PlugRLError(f"{user} needs JAX, and so Python 3.11 or later")
    if reason := missing_extra("server", ("jax", "optax", "safetensors")):
        raise PlugRLError(f"{user} needs the server extra: {reason}")


def start_jax(config: NetworkConfig, repeatable: bool) -> str:
    """Returns the device's name."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = [
        "--xla_cpu_prefer_vector_width=512",
        *["--xla_gpu_deterministic_ops=true"] * repeatable,
    ]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.getenv("XLA_FLAGS", "")])
    threads = config.cpu_threads or os.getenv("PJRT_NPROC") or max(1, usable_cores() // 2)
    os.environ["PJRT_NPROC"] = str(threads)

    import jax

    # Handing a small call to another thread takes longer than running it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (cache := _private_cache()):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if config.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    try:
        device = jax.devices("gpu" if _expects_gpu(config.device) else None)[0]
    except RuntimeError as error:
        raise PlugRLError(
            f"JAX cannot use a GPU ({' '.join(str(error).split())}); install the cuda extra "
            "on a machine with one, or pass --policy.device cpu"
        ) from error
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


def _expects_gpu(device: str) -> bool:
    """Whether running on the CPU would be a fault."""
    if device != "auto":
        return device != "cpu"
    is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.getenv("JAX_PLATFORMS")
    if is_hidden or not any(Path("/dev").glob("nvidia[0-9]*")):
        return False
    if importlib.metadata.entry_points(group="jax_plugins"):
        return True
    _log.warning(
        "This machine has an NVIDIA GPU, but JAX cannot use it: run `uv sync --extra cuda`"
    )
    return False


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

"""Trees of arrays in safetensors files, each array named by its path."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from plugrl_protocol.errors import PlugRLError
from plugrl_server.checkpoints import Checkpoint


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def is_finite(tree: Any) -> bool:
    return bool(_all_finite(tree))


def to_bytes(tree: Any) -> bytes:
    # safetensors scrambles an array that is not in C order.
    return safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in _named(tree).items()})


def read(checkpoint: Checkpoint, name: str) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(checkpoint.read(name))
    except safetensors.SafetensorError as error:
        raise PlugRLError(f"{checkpoint.path / name} is damaged: {error}") from error


def load(checkpoint: Checkpoint, name: str, like: Any) -> Any:
    """Read a tree with the names, shapes and types of `like`."""
    file, saved = checkpoint.path / name, read(checkpoint, name)
    wanted = _named(like)
    for name, x in wanted.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (x.shape, x.dtype):
            raise PlugRLError(f"{file} lacks {name} as {x.dtype} {list(x.shape)}")
        if not np.isfinite(saved[name]).all():
            raise PlugRLError(f"{file} is damaged: {name} is not finite")
    return jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in wanted])

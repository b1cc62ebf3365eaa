"""Spreads work over all visible devices: each holds the weights, and takes a share of the rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_AXIS = "rows"


@functools.cache
def _whole() -> NamedSharding | None:
    if jax.local_device_count() == 1:
        return None
    return NamedSharding(Mesh(jax.local_devices(), (_AXIS,), (AxisType.Auto,)), PartitionSpec())


def everywhere(tree: Any) -> Any:
    """A whole copy on each device. A jitted call that is given one runs on them all."""
    return jax.device_put(tree, _whole())


def on_first(tree: Any) -> Any:
    """The first device's copy of what is `everywhere`."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree) if _whole() else tree


def jit_on_all(function: Callable[..., Any]) -> Any:
    """`jax.jit`, where every device runs all of `function`, except what the next two share out."""
    if (whole := _whole()) is None:
        return jax.jit(function)
    specs: Any = {"in_specs": whole.spec, "out_specs": whole.spec}
    on_all = jax.shard_map(function, mesh=whole.mesh, check_vma=False, **specs)
    return jax.jit(on_all, in_shardings=whole)


def by_shares(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function(rows)`, for one that gives a row for each row."""
    if _whole() is None:
        return function(rows)
    results, count = function(_share(rows)[0]), _count(rows)
    return jax.tree.map(lambda x: jax.lax.all_gather(x, _AXIS, tiled=True)[:count], results)


def mean_gradient(
    loss: Callable[[Any, Any], tuple[jax.Array, Any]], params: Any, rows: Any
) -> tuple[Any, Any]:
    """`loss(params, rows)` gives each row's loss and a tree of other terms, all `[n]`.

    Returns the gradient of the mean loss, and the mean of each term. The devices meet once, over
    one flat vector. Left to divide the work itself, XLA has them meet so often that a CPU gains
    nothing.
    """
    mine, is_real = _share(rows) if _whole() else (rows, None)

    def part_of_means(params: Any) -> Any:
        return jax.tree.map(lambda x: jnp.sum(x, where=is_real) / _count(rows), loss(params, mine))

    parts = jax.grad(part_of_means, has_aux=True)(params)
    if _whole() is None:
        return parts
    flat, unflatten = ravel_pytree(parts)
    return unflatten(jax.lax.psum(flat, _AXIS))


def _count(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _share(rows: Any) -> tuple[Any, jax.Array | None]:
    """This device's rows. Where they do not divide, also which are not the last one repeated."""
    count, devices = _count(rows), jax.local_device_count()
    size = -(-count // devices)
    start = size * jax.lax.axis_index(_AXIS)
    if not count % devices:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), rows), None
    places = start + jnp.arange(size)
    return jax.tree.map(lambda x: jnp.take(x, places, 0, mode="clip"), rows), places < count

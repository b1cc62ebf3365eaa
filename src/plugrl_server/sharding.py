"""Spreads work over all visible devices: each holds the weights, and takes a share of the rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


@functools.cache
def _sharding(*axes: str) -> NamedSharding | None:
    if jax.local_device_count() == 1:
        return None
    mesh = Mesh(jax.local_devices(), ("rows",), (AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*axes))


def everywhere(tree: Any) -> Any:
    """A whole copy on each device. A jitted call that is given one runs on them all."""
    return jax.device_put(tree, _sharding())


def on_first(tree: Any) -> Any:
    """The first device's copy of what is `everywhere`."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree) if _sharding() else tree


def on_each(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Each device runs `function(whole, rows)` on its share of the rows, which must divide."""
    if (rows := _sharding("rows")) is None:
        return function
    given = PartitionSpec(), rows.spec
    return jax.shard_map(
        function, mesh=rows.mesh, in_specs=given, out_specs=rows.spec, check_vma=False
    )


def by_rows(tree: Any) -> Any:
    """Inside a jitted call: what follows from these arrays is divided along their first axis."""
    sharding = _sharding("rows")
    return jax.lax.with_sharding_constraint(tree, sharding) if sharding else tree


def jit_whole(function: Callable[..., Any]) -> Any:
    """`jax.jit` for a function that works `by_rows`. Its arguments and results are `everywhere`.

    Left to choose, XLA may split uneven rows in a way that JAX cannot express, and the call fails.
    """
    if (whole := _sharding()) is None:
        return jax.jit(function)
    return jax.jit(function, in_shardings=whole, out_shardings=whole)

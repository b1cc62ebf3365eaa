"""Finds the parts of Dict and Tuple spaces."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Space, spaces

Path = tuple[Any, ...]
"""The keys and indices that lead to a part."""


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """Each space within `space` that is not itself a Dict or a Tuple, in Gymnasium's order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def nest(space: Space[Any], values: Iterator[Any]) -> Any:
    """A value of `space`, from one value for each of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space)
    return next(values)

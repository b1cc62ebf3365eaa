"""Finds and imports env plugins."""

import importlib
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path

ENTRY_POINT_GROUP = "plugrl.envs"

SKIPPED: dict[str, str] = {}
"""The reason for each module that failed to import."""


def load_plugins(package: str, folders: Iterable[str]) -> None:
    """Import each `*_env.py` of a package, then the modules that installed packages name."""
    modules = [
        ".".join((package, *file.relative_to(folder).with_suffix("").parts))
        for folder in folders
        for file in sorted(Path(folder).rglob("*_env.py"))
    ]
    modules += [entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # A broken plugin must not take the others down.
            SKIPPED[module] = f"{type(error).__name__}: {error}"


def skip_warning(module: str, reason: str) -> str:
    return f"Skip loading env module {module}: {reason}"

"""Finds and imports plugins: envs, policies and algorithms."""

import importlib
import importlib.metadata
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from plugrl_protocol.errors import PlugRLError


def load_plugins(package: str, folders: Iterable[str], kind: str, group: str) -> list[str]:
    """Import each `*_<kind>.py` of a package, then the modules of an entry-point group.

    Returns a warning for each that failed.
    """
    modules = [
        ".".join((package, *file.relative_to(folder).with_suffix("").parts))
        for folder in folders
        for file in sorted(Path(folder).rglob(f"*_{kind}.py"))
    ]
    modules += [entry.module for entry in importlib.metadata.entry_points(group=group)]
    warnings = []
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # A broken plugin must not take the others down.
            warnings.append(skip_warning(kind, module, f"{type(error).__name__}: {error}"))
    return warnings


def skip_warning(kind: str, module: str, reason: str) -> str:
    return f"Skip loading {kind} module {module}: {reason}"


def as_file(word: str) -> tuple[Path, str | None] | None:
    """The parts of `FILE.py` or `FILE.py:NAME`."""
    match = re.fullmatch(r"(.+\.py)(?::(.+))?", word)
    return (Path(match[1]).expanduser().resolve(), match[2]) if match else None


def import_file(file: Path, kind: str) -> ModuleType:
    if not file.is_file():
        raise PlugRLError(f"There is no {kind} file {file}")
    # As for a script: it finds its neighbours, and children, which inherit the path, find it.
    sys.path.insert(0, str(file.parent))
    module = None if "." in file.stem else import_module(file.stem, file)
    if module is None or Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise PlugRLError(f"Rename {file}: Python cannot import it as {file.stem!r}")
    return module


def import_module(name: str, shown: object) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if where.filename.startswith("<") else f" ({where.filename}:{where.lineno})"
        raise PlugRLError(f"Cannot load {shown}: {type(error).__name__}: {error}{place}") from error


def file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).resolve() if file else None

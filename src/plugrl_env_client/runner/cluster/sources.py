"""The user's own modules that an env needs, which no node has installed."""

import ast
import contextlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from plugrl_env_client.runner.parcel import task_of
from plugrl_env_client.runner.run import Job
from plugrl_protocol.common.console import PACKAGES
from plugrl_protocol.common.plugins import file_of

Sources = dict[Path, dict[Path, bytes]]
"""By folder on the import path, and by path within that."""

_log = logging.getLogger(__name__)
_MOST_DATA_BYTES = 2**26


def gather(job: Job) -> Sources:
    """The env's modules, and the neighbours that they import, even within a function."""
    wanted, files = list(_starting_points(job)), dict[Path, Path]()
    while wanted:
        root, name = wanted.pop()
        is_installed = {"site-packages", "dist-packages"} & set(root.parts)
        if is_installed or name in PACKAGES or name in sys.stdlib_module_names:
            continue
        for file in _files_of(root, name):
            if file not in files:
                files[file] = root
                wanted += [(root, imported) for imported in _imports(file)]
    data = {file for file in files if file.suffix != ".py"}
    if sum(file.stat().st_size for file in data) > _MOST_DATA_BYTES:
        _log.warning("The env's data files are too large to send, so each node must have them")
        files = {file: root for file, root in files.items() if file not in data}
    sources: Sources = {}
    for file, root in files.items():
        sources.setdefault(root, {})[file.relative_to(root)] = file.read_bytes()
    return sources


def install(sources: Sources, folder: Path) -> None:
    """Where the node has the very same files, it uses those, and so finds what lies beside them."""
    for number, (root, files) in enumerate(sources.items()):
        if not all(_holds(root / name, content) for name, content in files.items()):
            root = folder / str(number)
            for name, content in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)
        sys.path.insert(0, str(root))


def _holds(file: Path, content: bytes) -> bool:
    with contextlib.suppress(OSError):
        return file.read_bytes() == content
    return False


def _starting_points(job: Job) -> Iterator[tuple[Path, str]]:
    modules, task = {job.family.module, job.family.env_class.__module__}, task_of(job)
    entry = getattr(gym.registry.get(task), "entry_point", None) or task
    if not isinstance(entry, str):
        modules.add(getattr(entry, "func", entry).__module__)  # Within a `partial`.
    elif ":" in entry:
        modules.add(entry.partition(":")[0])
    for name in {module.partition(".")[0] for module in modules}:
        if name != "__main__":
            yield from ((place.parent, name) for place in _places_of(name))
        elif (script := file_of(name)) and script.is_file():
            yield script.parent, script.stem
        else:  # A notebook has no file to read its imports from.
            yield from ((Path.cwd(), x) for x in list(sys.modules) if "." not in x)


def _places_of(name: str) -> list[Path]:
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return [Path(x) for x in spec.submodule_search_locations or [spec.origin or ""] if x]
    return []


def _files_of(root: Path, name: str) -> list[Path]:
    """A package goes whole. Of a folder without `__init__.py`, only the modules do."""
    folder = root / name
    is_package = (folder / "__init__.py").is_file()
    inner = folder.rglob("*" if is_package else "*.py") if folder in _places_of(name) else ()
    return [
        file
        for file in (root / f"{name}.py", *inner)
        if file.is_file()
        and not any(part.startswith((".", "__pycache__")) for part in file.relative_to(root).parts)
    ]


def _imports(file: Path) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes() if file.suffix == ".py" else "")):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]

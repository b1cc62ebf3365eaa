"""The registered env families, as commands list and choose them."""

import importlib
import inspect
import re
import sys
import traceback
from pathlib import Path

import plugrl_env_client.envs  # noqa: F401  (registers the plugins)
from plugrl_env_client.utils.discovery import SKIPPED, skip_warning
from plugrl_env_client.utils.registration import FAMILIES, Family
from plugrl_protocol.errors import PlugRLError, unknown_name


def find_family(env_id: str) -> Family:
    """By id, or as `FILE.py`, or as `FILE.py:ID` if that file registers several."""
    if match := re.fullmatch(r"(.+\.py)(?::(.+))?", env_id):
        return _from_file(Path(match[1]).resolve(), match[2])
    if family := FAMILIES.get(env_id.lower()):
        return family
    raise unknown_name("env id", env_id, (family.uid for family in FAMILIES.values()))


def _from_file(file: Path, env_id: str | None) -> Family:
    if not file.is_file():
        raise PlugRLError(f"There is no env file {file}")
    # As for a script: it finds its neighbours, and workers, which inherit the path, find it.
    sys.path.insert(0, str(file.parent))
    try:
        module = None if "." in file.stem else importlib.import_module(file.stem)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise PlugRLError(
            f"Cannot load {file}: {type(error).__name__}: {error} ({where.filename}:{where.lineno})"
        ) from error
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise PlugRLError(f"Rename {file}: Python cannot import it as {file.stem!r}")
    if env_id is not None:
        return find_family(env_id)
    found = [family for family in FAMILIES.values() if family.file == file]
    if len(found) != 1:
        ids = ", ".join(family.uid for family in found) or "no env"
        raise PlugRLError(f"{file} registers {ids}; name one as {file.name}:<env-id>")
    return found[0]


def require_installed(family: Family) -> None:
    if reason := family.missing():
        raise PlugRLError(skip_warning(family.module, reason))


def broken_plugins() -> list[str]:
    return [skip_warning(module, reason) for module, reason in SKIPPED.items()]


def list_families() -> str:
    lines = ["env ids:"]
    for _, family in sorted(FAMILIES.items()):
        about = inspect.cleandoc(family.env_class.__doc__ or "").partition("\n")[0]
        if family.missing():
            about += f" [not installed: uv sync --extra {family.env_class.extra}]"
        lines.append(f"  {family.uid:<14}{about}")
    return "\n".join(lines)

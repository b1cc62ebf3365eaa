"""The registered env families, as commands list and choose them."""

import inspect
from pathlib import Path

import plugrl_env_client.envs
from plugrl_env_client.utils.registration import FAMILIES, Family
from plugrl_protocol.common.plugins import as_file, import_file, skip_warning
from plugrl_protocol.errors import PlugRLError, unknown_name


def find_family(env_id: str) -> Family:
    """By id, or as `FILE.py`, or as `FILE.py:ID` if that file registers several."""
    if named := as_file(env_id):
        return _from_file(*named)
    if family := FAMILIES.get(env_id.lower()):
        return family
    raise unknown_name("env id", env_id, (family.uid for family in FAMILIES.values()))


def _from_file(file: Path, env_id: str | None) -> Family:
    import_file(file, "env")
    if env_id is not None:
        return find_family(env_id)
    found = [family for family in FAMILIES.values() if family.file == file]
    if len(found) != 1:
        ids = ", ".join(family.uid for family in found) or "no env"
        raise PlugRLError(f"{file} registers {ids}; name one as {file.name}:<env-id>")
    return found[0]


def require_installed(family: Family) -> None:
    if reason := family.missing():
        raise PlugRLError(skip_warning("env", family.module, reason))


def broken_plugins() -> list[str]:
    return plugrl_env_client.envs.BROKEN


def list_families() -> str:
    lines = ["env ids:"]
    for _, family in sorted(FAMILIES.items()):
        about = inspect.cleandoc(family.env_class.__doc__ or "").partition("\n")[0]
        if family.missing():
            about += f" [not installed: uv sync --extra {family.env_class.extra}]"
        lines.append(f"  {family.uid:<14}{about}")
    return "\n".join(lines)

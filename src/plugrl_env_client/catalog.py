"""The registered env families, as commands list and choose them."""

import inspect

import plugrl_env_client.envs  # noqa: F401  (registers the plugins)
from plugrl_env_client.utils.discovery import SKIPPED, skip_warning
from plugrl_env_client.utils.registration import FAMILIES, Family
from plugrl_protocol.errors import PlugRLError, unknown_name


def find_family(env_id: str) -> Family:
    if family := FAMILIES.get(env_id.lower()):
        return family
    raise unknown_name("env id", env_id, (family.uid for family in FAMILIES.values()))


def require_installed(family: Family) -> None:
    if reason := family.missing():
        raise PlugRLError(skip_warning(family.env_class.__module__, reason))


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

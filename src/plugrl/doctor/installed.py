"""Checks of what is installed."""

import importlib.metadata
import platform
from collections.abc import Iterator

from plugrl.doctor.findings import Finding, quoted
from plugrl_protocol.common.run_folder import versions_of
from plugrl_server.pins import pins_of, unmet

_SHOWN = ("plugrl", "numpy", "gymnasium", "websockets")


def check_packages() -> Iterator[Finding]:
    facts = {
        "version": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
    }
    yield Finding("python", "ok", "{version} on {system} {machine}".format(**facts), facts)
    pins = pins_of("plugrl")
    versions = versions_of(["plugrl", *(name for name, _ in pins)])
    absent = [f"{name}, which is not installed" for name, _ in pins if name not in versions]
    if problems := absent + unmet(pins):
        detail = f"plugrl needs {' and '.join(problems)}; run `uv sync`"
        yield Finding("packages", "fault", detail, {"versions": versions})
    else:
        yield Finding("packages", "ok", _listed(versions_of(_SHOWN)), {"versions": versions})


def check_families() -> Iterator[Finding]:
    from plugrl_env_client.catalog import broken_plugins
    from plugrl_env_client.utils.registration import FAMILIES

    for _, family in sorted(FAMILIES.items()):
        extra, versions = family.env_class.extra, versions_of(family.env_class.simulators)
        install = f"uv sync --extra {extra}" if extra else None
        facts = {"install": install, "versions": versions}
        # Families share simulators, so another extra's version may be the one that is there.
        others = unmet(pins_of("plugrl", extra))
        if not (missing := family.missing()) and not others:
            yield Finding(family.uid, "ok", _listed(versions) or "ready", facts)
        elif install is None:
            yield Finding(family.uid, "missing", str(missing).partition(";")[0], facts)
        else:
            notes = [f"not with {rival}" for rival in _rivals(extra)]
            if not missing:
                notes.append(f"needs {others[0]}")
            detail = f"{install} ({'; '.join(notes)})" if notes else install
            yield Finding(family.uid, "missing", detail, facts)
    for warning in broken_plugins():
        yield Finding("plugin", "fault", quoted(warning))


def _rivals(extra: str) -> list[str]:
    """The extras that cannot be installed beside this one, as they fix other versions."""

    def fixed(extra: str) -> dict[str, str]:
        return {name: bounds for name, bounds in pins_of("plugrl", extra) if "==" in bounds}

    ours = fixed(extra)
    return [
        other
        for other in importlib.metadata.metadata("plugrl").get_all("Provides-Extra", [])
        if any(ours.get(name, bounds) != bounds for name, bounds in fixed(other).items())
    ]


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())

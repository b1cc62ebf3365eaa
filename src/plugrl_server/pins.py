"""The versions that installed packages ask of each other, read without importing them."""

import importlib.metadata
import operator
import re

from plugrl_protocol.common.run_folder import versions_of

_COMPARISONS = {
    "==": operator.eq,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


def release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that 1.2, 1.2.0 and 1.2.0.dev3 are equal."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", match[0]).split("."))) if match else ()


def pins_of(package: str, extra: str | None = None) -> list[tuple[str, str]]:
    """Names and bounds, such as ("mujoco", "<3.4,>=3.3"), of a package or of one of its extras."""
    pins = []
    for line in importlib.metadata.requires(package) or ():
        requirement, _, marker = line.partition(";")
        owner = re.search(r"""extra == ['"](.+?)['"]""", marker)
        match = re.match(r"([\w.-]+)(?:\[.*\])?(.*)", requirement)
        if match and (owner[1] if owner else None) == extra:
            pins.append((match[1], match[2].strip(" ()")))
    return pins


def unmet(pins: list[tuple[str, str]]) -> list[str]:
    """Those that an installed version breaks, each as "mujoco<3.4,>=3.3, not 3.5.0"."""
    installed = versions_of(name for name, _ in pins)
    return [
        f"{name}{bounds}, not {installed[name]}"
        for name, bounds in pins
        if name in installed and not _allows(bounds, installed[name])
    ]


def _allows(bounds: str, version: str) -> bool:
    """Other kinds of bound, such as `~=` and wildcards, allow anything."""
    found = re.findall(r"([<>=]=|[<>])\s*([\w.+]+)\s*(?:,|$)", bounds)
    return all(_COMPARISONS[sign](release(version), release(bound)) for sign, bound in found)

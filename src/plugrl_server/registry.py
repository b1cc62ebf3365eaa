"""The policies and algorithms that commands offer, each a dataclass of its flags."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from plugrl_protocol.common.plugins import as_file, file_of, import_file, load_plugins
from plugrl_protocol.errors import PlugRLError, unknown_name

_Config = TypeVar("_Config", bound=type)


class Registry:
    def __init__(self, kind: str, group: str) -> None:
        self.kind, self._group = kind, group
        self._entries: dict[str, dict[str, Any]] = {}

    def register(
        self, name: str, override: bool = False, **variants: dict[str, Any]
    ) -> Callable[[_Config], _Config]:
        """Goes above `@dataclass`. A variant is a set of defaults, over those of `default`."""

        def register(config_class: Any) -> Any:
            if (known := self._entries.get(name)) and not override:
                module = type(known["default"]).__module__
                # A plugin that is also run as a script registers twice, from one file.
                if file_of(module) != file_of(config_class.__module__):
                    raise PlugRLError(
                        f"{name} is already registered by {module}; "
                        "choose another name or pass override=True"
                    )
            config_class.name = name
            each: dict[str, Any] = {"default": {}} | variants
            self._entries[name] = {k: config_class(**each["default"] | x) for k, x in each.items()}
            return config_class

        return register

    @functools.cached_property
    def entries(self) -> dict[str, dict[str, Any]]:
        """The variants of each name. The first use imports the plugins."""
        package, folder = f"{__package__}.{self.kind}", Path(__file__).parent / self.kind
        importlib.import_module(f"{package}.configs")
        for warning in load_plugins(package, [str(folder)], self.kind, self._group):
            print(f"warning: {warning}", file=sys.stderr)
        return self._entries

    def names(self, wanted: Callable[[Any], bool]) -> str:
        return ", ".join(
            name for name, variants in self.entries.items() if wanted(variants["default"])
        )

    def find(self, word: str) -> dict[str, Any]:
        """The variants of a name, of `FILE.py`, or of `FILE.py:NAME` if that registers several."""
        entries = self.entries
        if named := as_file(word):
            file, name = named
            import_file(file, self.kind)
            found = [
                k for k, x in entries.items() if file_of(type(x["default"]).__module__) == file
            ]
            if name is None and len(found) != 1:
                names = ", ".join(found) or f"no {self.kind}"
                raise PlugRLError(f"{file} registers {names}; name one as {file.name}:<name>")
            word = name or found[0]
        if word not in entries:
            raise unknown_name(self.kind, word, entries)
        return entries[word]

    def listing(self) -> str:
        lines = []
        for name, variants in self.entries.items():
            about = (inspect.getdoc(type(variants["default"])) or "").partition("\n")[0]
            others = f" Variants: {', '.join(list(variants)[1:])}." * (len(variants) > 1)
            lines.append(f"  {name:<20}{about}{others}")
        return "\n".join(lines)


POLICIES, ALGORITHMS = (
    Registry("policy", "plugrl.policies"),
    Registry("algorithm", "plugrl.algorithms"),
)
register_policy, register_algorithm = POLICIES.register, ALGORITHMS.register

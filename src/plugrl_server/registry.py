"""The policies and algorithms that commands offer, each a dataclass of its flags."""

import dataclasses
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


def plugin_file(config: object) -> Path | None:
    """Where a policy or an algorithm is defined, unless it is built in."""
    module = type(config).__module__
    return None if module.startswith(f"{__package__}.") else file_of(module)


class Registry:
    def __init__(self, kind: str, group: str) -> None:
        self.kind, self._group, self._package = kind, group, f"{__package__}.{kind}"
        self._entries: dict[str, dict[str, Any]] = {}
        self._overridden: set[str] = set()

    def register(
        self, name: str, override: bool = False, **variants: dict[str, Any]
    ) -> Callable[[_Config], _Config]:
        """Goes above `@dataclass`. A variant is a set of defaults, over those of `default`."""

        def register(config_class: Any) -> Any:
            self._check(config_class)
            config_class.name = name
            if override:
                self._overridden.add(name)
            elif name in self._overridden:  # What it replaces may be imported after it.
                return config_class
            elif known := self._entries.get(name):
                module = type(known["default"]).__module__
                # A plugin that is also run as a script registers twice, from one file.
                if file_of(module) != file_of(config_class.__module__):
                    raise PlugRLError(
                        f"{name} is already registered by {module}; "
                        "choose another name or pass override=True"
                    )
            each: dict[str, Any] = {"default": {}} | variants
            self._entries[name] = {k: config_class(**each["default"] | x) for k, x in each.items()}
            return config_class

        return register

    def _check(self, config_class: Any) -> None:
        name, base = config_class.__name__, f"{self.kind.title()}Config"
        is_decorated = "__dataclass_fields__" in vars(config_class)
        if inspect.get_annotations(config_class) and not is_decorated:
            raise PlugRLError(f"{name} needs @dataclass, below @register_{self.kind}")
        if base not in (parent.__name__ for parent in config_class.__mro__):
            raise PlugRLError(f"{name} must inherit from a class of {self._package}.configs")
        for field in dataclasses.fields(config_class):
            if field.init and field.default is field.default_factory is dataclasses.MISSING:
                raise PlugRLError(f"{name}.{field.name} needs a default")

    @functools.cached_property
    def entries(self) -> dict[str, dict[str, Any]]:
        """The variants of each name. The first use imports the plugins."""
        package, folder = self._package, Path(__file__).parent / self.kind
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
            found = [k for k, x in entries.items() if plugin_file(x["default"]) == file]
            if not found:
                raise PlugRLError(f"{file} registers no {self.kind}: use @register_{self.kind}")
            if name not in found and (name or len(found) > 1):
                names = ", ".join(found)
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


POLICIES = Registry("policy", "plugrl.policies")
ALGORITHMS = Registry("algorithm", "plugrl.algorithms")
register_policy, register_algorithm = POLICIES.register, ALGORITHMS.register

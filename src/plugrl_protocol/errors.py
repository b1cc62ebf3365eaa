"""The exception tree."""

import difflib
import importlib.util
from collections.abc import Iterable


class PlugRLError(Exception):
    """A failure whose message names the cause, so commands show it without a traceback."""


class ProtocolError(PlugRLError):
    """The peer broke the wire protocol. A new connection may do better."""


class Refusal(PlugRLError):
    """The server cannot serve this client, and reconnecting would not help."""


def printable(text: str, longest: int = 1000) -> str:
    """A peer's words, unable to steer a terminal, forge a log line or fill a disk."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:longest])
    return shown + "..." * (len(text) > longest)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> PlugRLError:
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return PlugRLError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}")


def missing_extra(extra: str, modules: Iterable[str]) -> str | None:
    """Say how to install `extra` if one of its modules is absent, without importing any."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed; run `uv sync --extra {extra}`"
    return None

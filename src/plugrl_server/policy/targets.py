"""Finds a user's callable, and reads which arguments it takes."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from plugrl_protocol.common.plugins import as_file, import_file, import_module
from plugrl_protocol.errors import PlugRLError


def load_target(target: str) -> Callable[..., Any]:
    """What `MODULE:NAME` or `FILE.py:NAME` names, or an instance of it if that is a class."""
    where, _, name = target.rpartition(":")
    if not (where and name):
        raise PlugRLError(f"--policy.target must be MODULE:NAME or FILE.py:NAME, not {target!r}")
    sys.path.append(str(Path.cwd()))  # Last, so that a stray file cannot hide an installed package.
    named = as_file(where)
    module = import_file(named[0], "policy") if named else import_module(where, where)
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise PlugRLError(f"{where} has no {name}") from None
    if isinstance(found, type):
        _require_takes(found, f"{target} must be built without arguments")
        return found()
    return found


def _require_takes(call: Any, rule: str, *args: object, **keywords: object) -> None:
    try:
        inspect.signature(call).bind(*args, **keywords)
    except TypeError as error:
        raise PlugRLError(f"{rule}: {error}") from None
    except ValueError:  # Compiled code may have no signature.
        pass


def asked_for(call: Any, name: str, optional: Sequence[str]) -> set[str]:
    """The `optional` arguments that `call` names. It must need no others."""
    if not callable(call):
        raise PlugRLError(f"{name} was given a {type(call).__name__}, which cannot be called")
    try:
        named = inspect.signature(call).parameters
    except ValueError:
        return set()
    # A PyTorch module's own `__call__` takes anything, and passes it on.
    if hasattr(call, "forward") and any(x.kind is x.VAR_KEYWORD for x in named.values()):
        return asked_for(call.forward, name, optional)
    asked = named.keys() & set(optional)
    rule = f"{name} calls with the observation, and on request {', '.join(optional)}"
    _require_takes(call, rule, None, **dict.fromkeys(asked))
    return asked

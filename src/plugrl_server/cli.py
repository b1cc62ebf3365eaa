"""`plugrl-run-server`."""

import inspect
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from plugrl_protocol.common.command import HELP, Signals, UsageError, exit_with, parse, specialized
from plugrl_protocol.common.plugins import as_file
from plugrl_protocol.errors import PlugRLError, unknown_name
from plugrl_server.registry import ALGORITHMS, POLICIES, Registry

PROG = "plugrl-run-server"
_USAGE = f"{PROG} <policy> [<variant>] <algorithm> [<variant>] [flags]"
_NOT_OFFERED = ("pi0-policy", "dppo-gaussian-policy")


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(_run, args)


def _run(args: Sequence[str]) -> None:
    from plugrl_server.config import BRING_YOUR_OWN, ServerConfig
    from plugrl_server.device import require_jax
    from plugrl_server.policy.configs import NetworkConfig

    words, flags = split_words(args)
    if not any(map(_names_algorithm, words[1:])) and set(flags) & set(HELP):
        print(f"usage: {_USAGE}\n\n{inspect.getdoc(ServerConfig)}\n")
        print(f"policies:\n{POLICIES.listing()}\n\nalgorithms:\n{ALGORITHMS.listing()}\n")
        print(
            "A FILE.py that registers one serves as its name. Add --help after both for the flags."
        )
        sys.exit(0)
    if words and words[0] in _NOT_OFFERED and words[0] not in POLICIES.entries:
        raise PlugRLError(f"{words[0]} is not offered. {BRING_YOUR_OWN}")
    policy, algo = choose(POLICIES, words), choose(ALGORITHMS, words)
    default = ServerConfig(policy=policy, algo=algo)
    schema = specialized(ServerConfig, policy, algo)
    config = parse(schema, flags, f"{PROG} {policy.name} {algo.name}", default=default)
    if isinstance(config.policy, NetworkConfig):
        require_jax(config.policy)

    from plugrl_server.main import run_server

    with Signals().held() as signals:
        run_server(config, signals)


def split_words(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words before the first flag, and the rest."""
    words = list(itertools.takewhile(lambda arg: not arg.startswith("-"), args))
    return words, list(args[len(words) :])


def choose(registry: Registry, words: list[str]) -> Any:
    """Take a name, and its variant if one is given, off the front of `words`."""
    if not words:
        raise UsageError(f"Name the {registry.kind} ({', '.join(registry.entries)}): {_USAGE}")
    variants, is_last = registry.find(name := words.pop(0)), registry is ALGORITHMS
    # A lone word before the flags is the next name, perhaps misspelt, and not a variant.
    is_next_name = not is_last and words and (_names_algorithm(words[0]) or len(words) == 1)
    has_variant = words and (words[0] in variants or not is_next_name)
    variant = words.pop(0) if has_variant else "default"
    if variant not in variants:
        raise unknown_name(f"{name} variant", variant, variants)
    if is_last and words:
        raise UsageError(f"Unexpected {words[0]!r} after the {registry.kind}")
    return variants[variant]


def _names_algorithm(word: str) -> bool:
    return word in ALGORITHMS.entries or as_file(word) is not None

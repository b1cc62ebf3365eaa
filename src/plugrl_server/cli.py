"""`plugrl-run-server`."""

import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from plugrl_protocol.common.command import HELP, Signals, UsageError, exit_with, parse, specialized
from plugrl_protocol.errors import PlugRLError, unknown_name
from plugrl_server.algorithm.configs import ALGORITHMS
from plugrl_server.config import ServerConfig
from plugrl_server.device import require_jax
from plugrl_server.policy.configs import POLICIES, NetworkConfig

PROG = "plugrl-run-server"
_USAGE = f"{PROG} <policy> [<variant>] <algorithm> [<variant>] [flags]"
_NOT_OFFERED = ("pi0-policy", "dppo-gaussian-policy")
Catalog = Mapping[str, Mapping[str, Any]]


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(_run, args)


def _run(args: Sequence[str]) -> None:
    words, flags = split_words(args)
    if not any(word in ALGORITHMS for word in words) and set(flags) & set(HELP):
        print(f"usage: {_USAGE}\n\n{inspect.getdoc(ServerConfig)}\n")
        print(f"policies:\n{_listing(POLICIES)}\n\nalgorithms:\n{_listing(ALGORITHMS)}\n")
        print("Add --help after a policy and an algorithm for the flags.")
        sys.exit(0)
    if words and words[0] in _NOT_OFFERED:
        raise PlugRLError(f"{words[0]} is not offered. Choose from: {', '.join(POLICIES)}")
    policy = choose("policy", POLICIES, words, followers=ALGORITHMS)
    algo = choose("algorithm", ALGORITHMS, words)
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


def choose(kind: str, catalog: Catalog, words: list[str], followers: Catalog | None = None) -> Any:
    """Take a name, and its variant if one is given, off the front of `words`."""
    if not words:
        raise UsageError(f"Name the {kind} ({', '.join(catalog)}): {_USAGE}")
    name = words.pop(0)
    if name not in catalog:
        raise unknown_name(kind, name, catalog)
    variants = catalog[name]
    # A lone word before the flags is the next name, perhaps misspelt, and not a variant.
    is_next_name = followers is not None and words and (words[0] in followers or len(words) == 1)
    has_variant = words and (words[0] in variants or not is_next_name)
    variant = words.pop(0) if has_variant else "default"
    if variant not in variants:
        raise unknown_name(f"{name} variant", variant, variants)
    if followers is None and words:
        raise UsageError(f"Unexpected {words[0]!r} after the {kind}")
    return variants[variant]


def _listing(catalog: Catalog) -> str:
    return "\n".join(
        f"  {name:<20}{inspect.getdoc(type(variants['default']))}"
        for name, variants in catalog.items()
    )

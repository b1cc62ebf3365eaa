"""`plugrl-run-env-client`.

Plugins import `main` while they are being discovered, so the rest is imported when it runs.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from plugrl_protocol.common.command import HELP, Signals, UsageError, exit_with, parse, specialized

if TYPE_CHECKING:
    from plugrl_env_client.utils.registration import Family

PROG = "plugrl-run-env-client"


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(_run, args)


def _run(args: Sequence[str]) -> None:
    family = choose_family(args, f"{PROG} <env-id>", "Run envs against a policy server.")

    from plugrl_env_client.config import ClientConfig

    schema = specialized(ClientConfig, family.config_class)
    config = parse(schema, args[1:], f"{PROG} {family.uid}")

    from plugrl_env_client.runner.client import run_client

    with Signals().held() as signals:
        run_client(family, config, signals)


def choose_family(args: Sequence[str], usage: str, about: str) -> "Family":
    """The family that the first argument names. `--help` in its place lists them and exits."""
    from plugrl_env_client import catalog

    for warning in catalog.broken_plugins():
        print(f"warning: {warning}", file=sys.stderr)
    if args and args[0] in HELP:
        print(f"usage: {usage} [flags]\n\n{about}\n\n{catalog.list_families()}\n")
        print(
            "A FILE.py that registers an env serves as an id. Add --help after one for the flags."
        )
        sys.exit(0)
    if not args or args[0].startswith("-"):
        raise UsageError(f"The env id comes first: {usage} [flags]. --help lists the ids")
    family = catalog.find_family(args[0])
    if not set(args) & set(HELP):
        catalog.require_installed(family)
    return family

"""`plugrl`."""

import importlib
from collections.abc import Sequence
from typing import NoReturn

from plugrl_protocol.common.command import HELP, UsageError, exit_with
from plugrl_protocol.errors import unknown_name

_COMMANDS = {
    "train": "train",
    "eval": "evaluate",
    "clone": "clone",
    "report": "report",
    "doctor": "doctor",
}
"""The module of each, and the function of the same name in it."""
_USAGE = """\
usage: plugrl <command> ...

commands:
  train <env-id> [<algorithm>]   Train a policy, with a server and its clients on this machine.
  eval <run-folder>              Score a run's latest checkpoint on its env.
  clone <policy> <run-folder>... Train a policy to act as in recorded trajectories.
  report <run-folder>...         Write one HTML page about a run, or comparing several.
  doctor [<address>]             Check this machine, and whether a server answers.

Add --help after a command for more."""


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(_run, args)


def _run(args: Sequence[str]) -> None:
    if not args:
        raise UsageError(f"Name a command: {', '.join(_COMMANDS)}. --help says what they do")
    if args[0] in HELP:
        print(_USAGE)
    elif name := _COMMANDS.get(args[0]):
        getattr(importlib.import_module(f"plugrl.{name}"), name)(args[1:])
    else:
        raise unknown_name("command", args[0], _COMMANDS)

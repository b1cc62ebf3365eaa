"""`plugrl report`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from plugrl_protocol.common.command import UsageError, parse
from plugrl_protocol.common.console import show
from plugrl_protocol.common.json_files import write_whole
from plugrl_protocol.common.run_folder import RUNS, OutputOptions
from plugrl_protocol.errors import PlugRLError, missing_extra

_MARK = b"<!DOCTYPE html>\n<!-- plugrl report -->\n"


@dataclass
class ReportFlags:
    """Write one HTML page about a run, or comparing several, that opens offline."""

    run_folders: tyro.conf.Positional[list[Path]]
    """Such as runs/<exp-name>."""
    output: Path | None = None
    """The page. By default report.html in the run's folder, or a new file in runs/ for several."""


def report(args: Sequence[str]) -> None:
    flags = parse(ReportFlags, args, "plugrl report")
    # `runs/*` takes in earlier comparisons too.
    given = {path.resolve(): path for path in flags.run_folders if not _is_report(path)}
    if not (folders := list(given.values())):
        raise UsageError("Name a run folder: plugrl report <run-folder>... [--output FILE]")
    if reason := missing_extra("report", ("jinja2", "matplotlib")):
        raise PlugRLError(reason)
    from plugrl.report.page import render
    from plugrl.report.runs import read_runs

    runs = read_runs(folders)
    output = flags.output or _default_output(folders)
    if os.path.lexists(output) and not _is_report(output):
        raise PlugRLError(f"{output} exists and is not a report; name another file with --output")
    page = render(runs, output.parent)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, _MARK + page.encode(errors="replace"))
    show(str(output))


def _default_output(folders: list[Path]) -> Path:
    if len(folders) == 1:
        return folders[0] / "report.html"
    return RUNS / f"{OutputOptions().name_run('report')}.html"


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK

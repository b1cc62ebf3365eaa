"""Puts the parts of a report into its template."""

from pathlib import Path
from typing import Any

import jinja2

from plugrl.report import curves, media, plots, settings
from plugrl.report.pairs import pairs_of
from plugrl.report.runs import Run
from plugrl_env_client.runner.table import HEADER, score_rows, time_split
from plugrl_protocol.common.tally import Tally

_TITLES = {"rollout/reward": "Mean return", "rollout/success": "Success"}


def render(runs: list[Run], page_folder: Path) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plugrl.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "commas": "{:,}".format,
        "difference": _difference,
        "svg": lambda plot: media.data_uri(plot, "image/svg+xml"),
    }
    experiments = settings.grouped(runs, settings.experiment_of).values()
    numbers = {run: number for number, alike in enumerate(experiments) for run in alike}
    pairs = pairs_of(runs)
    paired = {run for pair in pairs for run in (pair.run, pair.baseline)}
    played = [run for run in runs if len(run.episodes.ids)]
    evaluations = [run for run in played if not run.is_training]
    trained = [run for run in runs if run.curves]
    splits = {run: time_split({"timing": run.timing}) for run in runs}
    return environment.get_template("page.html").render(
        runs=runs,
        env_of=settings.env_of,
        colours={run: plots.colour(number) for run, number in numbers.items()},
        header=HEADER,
        scores={run: score_rows(run.episodes.scores) for run in runs if run.client},
        pairs=pairs,
        unpaired=[run for run in evaluations if run not in paired] if evaluations[1:] else [],
        learning={
            env: _learning(alike, numbers)
            for env, alike in settings.grouped(trained, settings.env_of).items()
        },
        distributions={
            env: _distributions(alike, numbers)
            for env, alike in settings.grouped(played, settings.env_of).items()
        },
        splits={run: split for run, split in splits.items() if sum(split.values())},
        galleries=media.galleries_of(runs, page_folder),
        settings=settings.compare(runs),
        most_points=curves.MOST_POINTS,
        budget_mb=media.BUDGET_MB,
    )


def _learning(runs: list[Run], numbers: dict[Run, int]) -> dict[str, Any]:
    groups = settings.grouped(runs, numbers.__getitem__)
    figures = []
    for key in dict.fromkeys([*_TITLES, *(key for run in runs for key in run.curves)]):
        lines = {
            number: found
            for number, alike in groups.items()
            if (found := [run.curves[key] for run in alike if key in run.curves])
        }
        if lines:
            is_wide = key in _TITLES
            plot = plots.learning_plot(lines, is_wide, is_share=key == "rollout/success")
            figures.append((_TITLES.get(key, key), plot, is_wide))
    differing = settings.compare([alike[0] for alike in groups.values()])["differing"]
    legend = [
        (alike, [f"{name.split(' ', 1)[1]} {values[i]}" for name, values in differing.items()])
        for i, alike in enumerate(groups.values())
    ]
    return {"figures": figures, "legend": legend, "has_band": len(groups) < len(runs)}


def _distributions(runs: list[Run], numbers: dict[Run, int]) -> dict[Run, bytes]:
    returns = [run.episodes.returns for run in runs]
    return dict(zip(runs, plots.histograms(returns, [numbers[run] for run in runs]), strict=True))


def _difference(tally: Tally, scale: float, digits: int) -> str:
    if tally.mean_return is None:
        return "-"
    values = (tally.mean_return, *(tally.return_interval() or ()))
    mean, *ends = (f"{value * scale:+.{digits}f}" for value in values)
    return f"{mean} ({' to '.join(ends)})" if ends else mean

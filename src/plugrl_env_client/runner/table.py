"""A summary as the rows that the terminal and the report both show."""

from typing import Any

from plugrl_env_client.runner.rows import NORMALIZED
from plugrl_protocol.common.tally import estimate
from plugrl_protocol.errors import printable

HEADER = ("Episodes", "Mean return (95% interval)", "Success (95% interval)", "Mean length")
_ACTIVITIES = {
    "stepping": ("env_step_s",),
    "rendering": ("render_s",),
    "waiting": ("infer_wait_s", "feedback_s"),
    "recording": ("record_s",),
}


def score_rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    """For each task if there are several, and then for all: a label, and the cells of `HEADER`."""
    scores = [*summary["tasks"].items(), ("All", summary)]
    return [
        (
            task,
            f"{score['episodes']:,}",
            estimate(score["mean_return"], score["mean_return_ci95"], ".2f"),
            estimate(score["success_rate"], score["success_rate_ci95"], ".1%"),
            "-" if score["mean_length"] is None else f"{score['mean_length']:.1f}",
        )
        for task, score in scores
    ]


def time_split(summary: dict[str, Any]) -> dict[str, float]:
    """The workers' seconds by what they were doing."""
    timing = summary["timing"]
    return {name: sum(timing[key] for key in keys) for name, keys in _ACTIVITIES.items()}


def as_text(summary: dict[str, Any]) -> str:
    rows = [("", *HEADER)] + [(printable(task, 60), *cells) for task, *cells in score_rows(summary)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if NORMALIZED in summary:
        interval = summary.get(f"{NORMALIZED}_ci95")
        lines.append(f"Normalised score: {estimate(summary[NORMALIZED], interval, '.2f')}")
    if simulators := summary["simulators"]:
        lines.append(f"Simulators: {', '.join(map(' '.join, simulators.items()))}")
    split = time_split(summary)
    if total := sum(split.values()):
        shares = [
            f"{name} {seconds:.2f} s ({seconds / total:.0%})" for name, seconds in split.items()
        ]
        lines.append(f"Time: {', '.join(shares)}")
    notes = {
        "steps_per_second": "{:,.0f} env steps/s",
        "action_selection": "{} actions",
        "unfinished_episodes": "{:,} unfinished episodes left out",
        "errors": "{:,} episodes run again after an error",
        "replaced_workers": "{:,} workers replaced",
        "recording_errors": "{:,} recordings failed",
    }
    lines.append(
        ", ".join(note.format(summary[key]) for key, note in notes.items() if summary[key])
    )
    return "\n".join(lines)

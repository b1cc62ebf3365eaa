"""PlugRL beside EnvPool, Gymnasium, stock websockets, Stable-Baselines3 and SBX.

    uv run --extra all --extra sb3 --group bench --with sbx-rl python benchmarks/matrix.py

Each peer's settings are tried first. Then PlugRL and the peer at its best take turns, and the table
has the medians. It exits with 1 if an aim is missed.
"""

import argparse
import fnmatch
import json
import sys
import tempfile
from pathlib import Path

import images
import ppo_speed
import rollout
import solving
import startup
import stepping
from comparison import CORES, HEADER, Row

PARTS = {
    **dict.fromkeys(rollout.CASES, rollout),
    "stepping": stepping,
    "images": images,
    **dict.fromkeys(ppo_speed.CASES, ppo_speed),
    **dict.fromkeys(solving.CASES, solving),
    "startup": startup,
}


def rows_of(name, repeats, folder):
    file = folder / f"{name}.json"
    if not file.exists():
        file.write_text(json.dumps([vars(row) for row in PARTS[name].rows(name, repeats)]))
    return [Row(**fields) for fields in json.loads(file.read_text())]


def plot(rows, file):
    import matplotlib.pyplot as plt

    figure, panel = plt.subplots(figsize=(11, 1 + 0.24 * len(rows)), layout="constrained")
    labels = [f"{row.work}: {row.peer}".replace("`", "") for row in rows]
    colors = ["tab:blue" if row.ratio >= 1 else "tab:orange" for row in rows]
    bars = panel.barh(labels, [row.ratio - 1 for row in rows], left=1, color=colors)
    panel.bar_label(bars, [f"{row.ratio:.2f}" for row in rows], padding=3, fontsize=8)
    panel.scatter([row.aim for row in rows], labels, marker="|", color="black", label="Aim")
    panel.set_xscale("log")
    panel.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], [f"{x}x" for x in ticks])
    panel.set(xlabel="PlugRL's speed over the peer's", ylim=(len(rows), -1))
    panel.tick_params(axis="y", labelsize=8)
    panel.minorticks_off()
    panel.legend()
    figure.savefig(file, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["*"], help=f"patterns for {list(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path, help="keep results here, and use those it has")
    parser.add_argument("--plot", type=Path, help="draw the ratios into this file")
    args = parser.parse_args()
    print(f"Env steps a second, or seconds, on {CORES} cores: median of {args.repeats}\n\n{HEADER}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.results or Path(scratch)).mkdir(exist_ok=True)
        for name in (name for pattern in args.parts for name in fnmatch.filter(PARTS, pattern)):
            for row in rows_of(name, args.repeats, folder):
                rows.append(row)
                print(row, flush=True)
    if args.plot:
        plot(rows, args.plot)
    sys.exit(any(row.is_missed for row in rows))


if __name__ == "__main__":
    main()

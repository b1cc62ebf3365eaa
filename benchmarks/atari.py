"""Atari through PlugRL's real commands with `dummy-policy`, beside EnvPool's bare stepping.

    uv run --extra atari --group bench python benchmarks/atari.py

Both play random actions in 16 envs, with the same preprocessing. EnvPool's settings are tried
first. Then PlugRL and the best few take turns, and the table gives the best median.
"""

import argparse
import itertools
import statistics
import sys

import envpool
import numpy as np
from commands import serving
from peers import WARM_UP_S, overlapped, speed, vector

from plugrl_protocol.common.processes import usable_cores

ENVS, TARGET, FINALISTS = 16, 0.9, 2
CORES = min(usable_cores(), ENVS)
PROCS = max(count for count in range(1, CORES + 1) if ENVS % count == 0)
CHUNKS = {"4, the dummy policy's": "", "1": "--runner.replan-steps 1"}


def plugrl(game, episodes, flags):
    flags += f" --num-envs {ENVS // PROCS} --num-procs {PROCS} --total-episodes {episodes}"
    with serving("dummy-policy") as client:
        return client.speed(f"atari-v1 --env.name {game}NoFrameskip-v4 {flags}")


def bare(game, setting, seconds):
    """EnvPool's defaults are our preprocessing. A batch of fewer than all is its async mode."""
    batch, threads, affinity = setting
    pool = envpool.make_gymnasium(
        f"{game}-v5",
        num_envs=ENVS,
        batch_size=batch,
        num_threads=threads,
        thread_affinity_offset=affinity,
    )
    # Drawn ahead, so that EnvPool pays for no policy.
    stock = itertools.cycle(
        np.random.default_rng(0).integers(pool.action_space.n, size=(999, batch))
    )
    rounds = (vector if batch == ENVS else overlapped)(pool, lambda _: next(stock))
    next(rounds)
    speed(rounds, WARM_UP_S)
    return speed(rounds, seconds)


def cell(speeds):
    return f"{statistics.median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    settings = itertools.product([ENVS, ENVS // 2, ENVS // 4], [CORES], [-1, 0])
    tried = {setting: bare(args.game, setting, 1) for setting in settings}
    for setting, measured in tried.items():
        print(f"envpool (batch, threads, affinity) {setting}: {measured:,.0f}", file=sys.stderr)
    theirs = {setting: [] for setting in sorted(tried, key=tried.get)[-FINALISTS:]}
    ours = {chunk: [] for chunk in CHUNKS}
    for _ in range(args.repeats):
        for chunk, speeds in ours.items():
            speeds.append(plugrl(args.game, args.episodes, CHUNKS[chunk]))
        for setting, speeds in theirs.items():
            speeds.append(bare(args.game, setting, 4))

    best = max(theirs, key=lambda setting: statistics.median(theirs[setting]))
    print(f"{args.game}, env steps a second on {CORES} cores: median of {args.repeats}\n")
    print(f"| Chunk | PlugRL | EnvPool, batches of {best[0]} | Ratio | Target |")
    print("|---|---|---|---|---|")
    for chunk, speeds in ours.items():
        ratio = statistics.median(speeds) / statistics.median(theirs[best])
        verdict = f"{TARGET}x, {'met' if ratio >= TARGET else 'missed'}"
        print(f"| {chunk} | {cell(speeds)} | {cell(theirs[best])} | {ratio:.2f}x | {verdict} |")


if __name__ == "__main__":
    main()

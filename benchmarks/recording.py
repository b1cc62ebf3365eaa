"""What recording costs in throughput and in memory.

uv run --extra all --group bench python benchmarks/recording.py
"""

import argparse
import statistics

from commands import serving
from memory import watch

HOPPERS = "mujoco-v1 --env.name Hopper-v5 --num-envs 64 --num-episodes 2000 --runner.seed 0"
FILMS = {
    "500 filmed CartPole episodes": "classic-v1 --num-envs 4 --num-episodes 500",
    "One filmed Pendulum episode of 10,000 steps, with its trajectory": (
        "classic-v1 --env.name Pendulum-v1 --env.max-episode-steps 10000 "
        "--recorder.record-trajectory"
    ),
}


def throughput(pairs):
    """Many short pairs of the same episodes, in turns, because a machine's speed drifts."""
    costs, shares = [], []
    with serving("gaussian-policy") as client:
        client.speed(HOPPERS)  # Fills the compilation caches.
        for pair in range(pairs):
            speeds = {}
            for frequency in (0, 100) if pair % 2 else (100, 0):
                speeds[frequency] = client.speed(f"{HOPPERS} --recorder.episode-freq {frequency}")
                if frequency:
                    timing = client.summary()["timing"]
                    shares.append(timing["record_s"] / timing["collect_time_s"])
            costs.append(1 - speeds[100] / speeds[0])
    low, middle, high = statistics.quantiles(costs)
    print(f"64 Hoppers, one episode in 100: costs {middle:.1%} (quartiles {low:.1%}, {high:.1%})")
    print(f"  of which on the stepping thread: {statistics.median(shares):.1%}", flush=True)


def memory(name, args):
    with serving("dummy-policy") as client:
        peaks = watch(client.command(f"{args} --recorder.record-video"), client.folder)
        assert not client.summary()["recording_errors"]
    print(f"{name}: peak MiB by quarter of the run: {peaks}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=24, help="0 leaves the throughput out")
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    if options.pairs:
        throughput(options.pairs)
    for film in () if options.no_memory else FILMS.items():
        memory(*film)

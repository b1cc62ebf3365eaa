"""Rollouts through a relay on loopback that delays them, or limits their rate.

    uv run --extra mujoco --extra server python benchmarks/network.py

No run sets `--runner.groups`. The undelayed HalfCheetahs go straight to the server, so the relay's
own work counts against the delayed ones. For images, each observation's bytes count once, over the
time from the connection's first byte to its last.
"""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from commands import serving

from plugrl_env_client.envs.dummy_env import DummyEnv
from plugrl_protocol.common.processes import usable_cores

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from tcp_relay import Relay

CORES = usable_cores()
ROUND_TRIP_S, CHEETAHS, DELAY_TARGET = 0.02, 2048, 0.8
BITS_PER_SECOND, CAMERA_ENVS, IMAGE_STEPS, RATE_TARGET = 100e6, 16, 16, 0.9


def spread(values, style):
    low, middle, high = (format(f(values), style) for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def row(work, measured, against, ratio, target):
    verdict = f"{target}x, {'met' if ratio >= target else 'missed'}"
    print(f"| {work} | {measured} | {against} | {ratio:.2f}x | {verdict} |", flush=True)


def delay(args):
    flags = f"mujoco-v1 --env.name HalfCheetah-v5 --num-procs {CORES} --num-envs "
    flags += f"{CHEETAHS // CORES} --runner.max-episode-steps"
    with serving("gaussian-policy") as near, Relay(int(near.port), ROUND_TRIP_S) as relay:
        far = replace(near, port=relay.port)
        far.speed(f"{flags} 150")  # Long enough for the server to compile for each group size.
        runs = [
            [client.speed(f"{flags} {args.steps}") for client in (near, far)]
            for _ in range(args.repeats)
        ]
        timing = far.summary()["timing"]
    undelayed, delayed = zip(*runs, strict=True)
    rows = timing["env_steps"] / timing["infer_calls"]
    row(
        f"{CHEETAHS} HalfCheetahs, {1000 * ROUND_TRIP_S:g} ms, {rows:.0f} rows a request",
        f"{spread(delayed, ',.0f')} steps/s",
        f"{spread(undelayed, ',.0f')} undelayed",
        statistics.median(delayed) / statistics.median(undelayed),
        DELAY_TARGET,
    )


def observation_bytes():
    observation = DummyEnv().reset(seed=0)[0]
    return sum(x.nbytes for x in (observation.images | observation.states).values())


def megabits(client, round_trip_s):
    flags = f"dummy-v1 --num-envs {CAMERA_ENVS} --env.terminated-prob 0 --runner.replan-steps 1"
    with Relay(int(client.port), round_trip_s, BITS_PER_SECOND) as relay:
        replace(client, port=relay.port).speed(f"{flags} --runner.max-episode-steps {IMAGE_STEPS}")
    summary, seconds = client.summary(), relay.last_byte_at - relay.first_byte_at
    return (summary["env_steps"] + summary["episodes"]) * observation_bytes() * 8e-6 / seconds


def rate(args):
    trips, link = (0, ROUND_TRIP_S), BITS_PER_SECOND / 1e6
    with serving("dummy-policy") as client:
        runs = [[megabits(client, trip) for trip in trips] for _ in range(args.repeats)]
    for trip, rates in zip(trips, zip(*runs, strict=True), strict=True):
        work = f"{CAMERA_ENVS} envs with two cameras, {1000 * trip:g} ms"
        share = statistics.median(rates) / link
        row(work, f"{spread(rates, '.1f')} Mbit/s", f"A link of {link:g}", share, RATE_TARGET)


def main():
    cases = {"delay": delay, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400, help="of each HalfCheetah")
    args = parser.parse_args()
    print(f"On {CORES} cores: median of {args.repeats} (least to most)\n")
    print("| Work | Through the relay | Against | Ratio | Target |\n|---|---|---|---|---|")
    for name in args.cases:
        cases[name](args)


if __name__ == "__main__":
    main()

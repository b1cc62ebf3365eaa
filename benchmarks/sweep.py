"""Looks for cliffs and leaks: throughput by envs, chunk and clients, and a run ten times as long.

uv run --extra classic --extra server --group bench python benchmarks/sweep.py
"""

import argparse
import tempfile
from pathlib import Path

import connections
import numpy as np
from commands import BIN, row_seconds, serving
from memory import watch


def show(name, speeds):
    print(f"\n| {name} | {' | '.join(f'{x:,}' for x in speeds)} |\n|---{'|---' * len(speeds)}|")
    print(
        f"| Thousands of env steps/s | {' | '.join(f'{x / 1e3:,.0f}' for x in speeds.values())} |"
    )


def cartpole(client, envs, chunk=1):
    """About a second's episodes. The better of two, as the first may compile."""
    episodes = int(envs * chunk**0.5 / (1.2e-3 + envs * 3e-6))
    return max(
        client.speed(f"classic-v1 --num-envs {envs} --num-episodes {episodes}") for _ in "12"
    )


def envs():
    with serving("categorical-policy") as client:
        sizes = [1, 3, 16, 65, 256, 1023, 1025, 4096, 4100, 16_384]
        show("Envs", {size: cartpole(client, size) for size in sizes})


def chunks():
    speeds = {}
    for chunk in (1, 2, 4, 8, 16):
        with serving("categorical-policy", "--policy.action-horizon", str(chunk)) as client:
            speeds[chunk] = cartpole(client, 256, chunk)
    show("Chunk, with 256 envs", speeds)


def clients():
    speeds = {}
    for count in (1, 2, 4, 16, 64, 256):
        with serving("categorical-policy") as client:
            speeds[count] = max(connections.speeds(client.port, count, 8, 1).sum() for _ in "12")
    show("Clients of 8 envs", speeds)


def length():
    with tempfile.TemporaryDirectory() as folder:
        flags = "train classic-v1 --exp-name x --algo.global-steps 4096000"
        memory = watch([BIN / "plugrl", *flags.split()], folder)
        seconds = row_seconds(Path(folder, "runs/x"), after=0)[1]
    quarters = ", ".join(f"{part.sum():.1f}" for part in np.array_split(seconds, 4))
    print(f"\nPPO on CartPole for 4,096,000 steps, by quarter: {quarters} s; {memory} MiB")
    with serving("dummy-policy") as client:
        memory = watch(client.command("dummy-v1 --num-episodes 2000"), client.folder)
    print(f"The client alone for 2000 episodes of dummy-v1, by quarter: {memory} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (envs, chunks, clients, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()

"""A real server's total throughput over 256 connections at once, beside that over 16.

    uv run --extra server python benchmarks/connections.py

256 client processes would measure the scheduler of a small machine. So this one process drives all
connections, through the client's own handshake, framing and encoding, and simulates nothing: each
connection answers an action at once, with the same CartPole-sized step of an endless episode.
"""

import argparse
import statistics
import sys
import time

import numpy as np
from commands import serving

from plugrl_env_client.runner.dial import dial, locate
from plugrl_protocol import packed, plain
from plugrl_protocol.common.processes import usable_cores
from plugrl_protocol.messages import EPISODES, NORMAL, Feedback, Fresh, Infer
from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import Rows
from plugrl_protocol.spaces import ActionSpace, Announcement
from plugrl_protocol.switchboard import Switchboard

FEW, MANY, TARGET = 16, 256, 0.8
WARM_UP_S = 0.3


def frames(envs):
    """What opens a conversation, and what follows each action."""
    rows, zeros = Rows.span(0, envs), np.zeros(envs, np.int64)
    state = np.random.default_rng(0).normal(size=(envs, 4)).astype(np.float32)
    observation = Observation({}, {"obs": state})
    announcement = Announcement("load", ActionSpace.assumed(2, discrete=True), (envs,))
    first = Infer(rows, Fresh(rows.ids, observation, zeros, rows.ids), zeros, 0, None, announcement)
    step = packed.encode_step(Feedback(rows, observation, np.ones(envs), 1), Infer(rows))
    return plain.encode_step(None, first, [EPISODES]), [step]


def play(board, channels, step, seconds):
    """Each connection's env steps a second."""
    steps, began = dict.fromkeys(channels, 0), time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for channel in board.wait(0.1):
            if not channel.is_open:
                sys.exit(f"The server closed a connection: {channel.protocol.close_rcvd}")
            if channel.inbox:
                frame = channel.inbox.popleft()
                codec = packed if frame.startswith(packed.CHUNK_PREFIX) else plain
                steps[channel] += codec.decode_action(frame).chunk.shape[1]
                board.send(channel, step)
    return np.array(list(steps.values())) / elapsed


def speeds(port, connections, envs, seconds):
    opening, step = frames(envs)
    uri = locate("127.0.0.1", int(port))
    board = Switchboard()
    try:
        channels = [dial(board, uri, 60, lambda: None) for _ in range(connections)]
        for channel in channels:
            plain.decode_metadata(channel.inbox.popleft())
            board.send(channel, opening)
        play(board, channels, step, WARM_UP_S)
        return play(board, channels, step, seconds)
    finally:
        board.close(NORMAL)


def measure(envs, repeats, seconds):
    """Prints a row, and returns whether it meets the target."""
    totals, shares = {FEW: [], MANY: []}, []
    for _ in range(repeats):
        # A new one each time, before its lines on who joined can fill the pipe that nobody reads.
        with serving("categorical-policy") as client:
            for connections in totals:  # The policy compiles for each size of batch.
                speeds(client.port, connections, envs, 1)
            for connections, measured in totals.items():
                each = speeds(client.port, connections, envs, seconds)
                if not each.all():
                    sys.exit(f"Of {connections} connections, {sum(each == 0)} got no action")
                measured.append(each.sum())
            shares.append(each.min() / each.mean())
    ratio = statistics.median(totals[MANY]) / statistics.median(totals[FEW])
    cells = [
        f"{statistics.median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in totals.values()
    ]
    verdict = f"{TARGET}x, {'met' if ratio >= TARGET else 'missed'}"
    print(f"| {envs} | {' | '.join(cells)} | {ratio:.2f}x | {verdict} | {min(shares):.0%} |")
    return ratio >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", type=int, default=[1, 8, 64], help="on a connection")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    print(f"Env steps a second on {usable_cores()} cores: median of {args.repeats} (least to most)")
    print(
        f"\n| Envs each | {FEW} connections | {MANY} connections | Ratio | Target "
        f"| Slowest of the {MANY}, against their mean |\n|---|---|---|---|---|---|"
    )
    met = [measure(envs, args.repeats, args.seconds) for envs in args.envs]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

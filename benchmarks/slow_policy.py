"""32 one-env clients of a policy that takes 50 ms a call, batched and served one at a time.

    uv run python benchmarks/slow_policy.py

Each client is a real worker process, with Gymnasium's CartPole and a connection of its own. One at
a time, the policy takes its 50 ms for each row. The two ways alternate in one run, so the clients
start only once.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from commands import ENVIRONMENT, serving

from plugrl_protocol.common.processes import usable_cores
from plugrl_server.policy.configs import CallableConfig
from plugrl_server.registry import register_policy

CLIENTS, CALL_S, TARGET = 32, 0.05, 24
SINGLY, CALLS = "one-at-a-time", "calls.txt"


def policy(observation, env_ids):
    """Notes when each call ends, and for whom."""
    time.sleep(CALL_S * (len(env_ids) if Path(SINGLY).exists() else 1))
    with Path(CALLS).open("a") as file:
        print(time.time(), *env_ids, file=file)
    state = observation["states"]["obs"]
    return (state[:, 2] + state[:, 3] > 0)[:, None]


@register_policy("slow-policy")
class SlowConfig(CallableConfig):
    def make(self):
        return policy


def calls_since(folder, start):
    lines = (line.split() for line in (folder / CALLS).read_text().split("\n")[:-1])
    return [(float(end), envs) for end, *envs in lines if float(end) > start]


def measure(folder, singly, seconds):
    """Env steps a second, and rows in a call."""
    (folder / SINGLY).touch() if singly else (folder / SINGLY).unlink(missing_ok=True)
    time.sleep(CLIENTS * CALL_S + 0.5)  # For a call of the other kind to end.
    start = time.time()
    time.sleep(seconds)
    (first, _), *calls = calls_since(folder, start)
    rows = sum(len(envs) for _, envs in calls)
    return rows / (calls[-1][0] - first), rows / len(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    with serving(Path(__file__).resolve()) as client:
        folder = Path(client.folder)
        (folder / CALLS).touch()
        flags = f"--num-procs {CLIENTS} --num-episodes 1000000 --runner.start-method fork"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = client.command(f"gym-v1 --env.name CartPole-v1 {flags}")
        with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **quiet) as clients:
            try:
                while len({env for _, envs in calls_since(folder, 0) for env in envs}) < CLIENTS:
                    if clients.poll() is not None:
                        sys.exit(f"{command} failed")
                    time.sleep(0.5)
                runs = [
                    [measure(folder, singly, args.seconds) for singly in (False, True)]
                    for _ in range(args.repeats)
                ]
            finally:
                clients.terminate()
    batched, rows, singly = zip(*((*first, second[0]) for first, second in runs), strict=True)
    ratio = statistics.median(batched) / statistics.median(singly)
    cells = [
        f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in (batched, singly)
    ]
    print(f"Env steps a second on {usable_cores()} cores: median of {args.repeats} (least to most)")
    print("\n| Batched | One at a time | Ratio | Target | Rows in a call |\n|---|---|---|---|---|")
    verdict = f"{TARGET}x, {'met' if ratio >= TARGET else 'missed'}"
    print(f"| {' | '.join(cells)} | {ratio:.1f}x | {verdict} | {statistics.median(rows):.1f} |")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()

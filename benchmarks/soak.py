"""Trains with PPO on 32 client processes, while processes are killed and connections are abused.

    uv run --extra server python benchmarks/soak.py

Fails unless the policy learns, the learner gets each transition at most once and joins none across
a gap, and the server's memory stays flat. The seed fixes the faults, but not what they interrupt.
It reads /proc, so it needs Linux, and about 4 GB of memory.
"""

import argparse
import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soak_witness
from commands import BIN, ENVIRONMENT, run
from soak_network import send_garbage

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from tcp_relay import Relay

HERE = Path(__file__).resolve().parent
CLIENTS, ENVS, SERVER_KILLS = 32, 8, 3
EVERY_S = {"client kills": 15, "worker kills": 15, "cuts": 2, "garbage": 1}
"""The mean time between two faults of a kind."""
MOST_GROWTH_MIB, SHORTEST_LIFE_S = 8, 100
"""A shorter life is still starting up in its second quarter, so its memory is not judged."""
PATIENCE_S = 180


@dataclass
class Life:
    """Of one server process."""

    process: subprocess.Popen
    log: Path
    notes: Path
    first_step: int
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    memory: list = field(default_factory=list)
    """Resident MiB, about once a second."""
    metrics: list = field(default_factory=list)


class Soak:
    def __init__(self, folder, minutes, seed):
        self.folder, self._minutes, self._seed = folder, minutes, seed
        self.lives, self.faults, self.unrefused = [], collections.Counter(), 0
        self._rng, self._relay, self._clients = np.random.default_rng(seed), Relay(), {}
        # In turns, since a client rightly gives up on a worker that dies again and again.
        self._victims = collections.deque(self._rng.permutation(CLIENTS).tolist())
        self._sampled_at = 0.0

    def play(self):
        self._start_server()
        for number in range(CLIENTS):
            self._start_client(number)
            self._wait(lambda: self._relay.connections == len(self._clients), "a client joined")
        self._wait(self._saved_step, "a checkpoint was saved")
        began = time.monotonic()
        for at, kind in self._schedule():
            self._wait(lambda due=began + at: time.monotonic() > due, "the next fault was due")
            self.faults[kind] += self._strike(kind)
        self._wait(lambda: time.monotonic() > began + 60 * self._minutes, "the time was up")
        before = self.episode_ids()
        self._wait(
            lambda: all(len(x) > len(y) for x, y in zip(self.episode_ids(), before, strict=True)),
            "every client finished another episode",
        )
        self._end_server(signal.SIGTERM)

    def close(self):
        for process in [*self._clients.values(), *(life.process for life in self.lives)]:
            process.kill()
            process.wait()

    def episode_ids(self):
        files = (self._run_of(number) / "episodes.jsonl" for number in range(CLIENTS))
        return [
            re.findall(r'"episode": ?(\d+),', x.read_text()) if x.exists() else [] for x in files
        ]

    def _schedule(self):
        seconds, rng = 60 * self._minutes, self._rng
        shares = np.arange(1, SERVER_KILLS + 1) + rng.uniform(-0.1, 0.1, SERVER_KILLS)
        events = [(seconds * share / (SERVER_KILLS + 1), "server kills") for share in shares]
        for kind, every in EVERY_S.items():
            events += [(at, kind) for at in rng.uniform(0, seconds, round(seconds / every))]
        return sorted(events)

    def _strike(self, kind):
        """Returns whether there was something to hit."""
        if kind == "cuts":
            return self._relay.cut(self._rng)
        if kind == "garbage":
            self.unrefused += not send_garbage(self._relay.target, self._rng)
        elif kind == "server kills":
            self._end_server(signal.SIGKILL)
            self._start_server("--resume")
        else:
            self._victims.rotate()
            client = self._clients[number := self._victims[0]]
            worker = self._wait(lambda: _worker_of(client), "a client had a worker")
            if kind == "worker kills":
                os.kill(worker, signal.SIGKILL)
            else:
                client.kill()
                client.wait()
                self._start_client(number, "--resume")
        return True

    def _run_of(self, number):
        """The first client shares the server's folder, where `plugrl eval` looks for the env."""
        return self.folder / "runs" / (f"client-{number}" if number else "soak")

    def _saved_step(self):
        return max((int(x.name) for x in self._run_of(0).glob("checkpoints/[0-9]*")), default=0)

    def _start(self, command, flags, log):
        with log.open("a") as output:
            return subprocess.Popen(
                [*command, *flags.split()],
                cwd=self.folder,
                env=ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _start_client(self, number, more=""):
        command = BIN / "plugrl-run-env-client", HERE / "soak_env.py"
        flags = (
            f"--server-port {self._relay.port} --num-envs {ENVS} --exp-name "
            f"{self._run_of(number).name} --runner.seed {self._seed * CLIENTS + number} {more}"
        )
        self._clients[number] = self._start(command, flags, self.folder / f"client-{number}.log")

    def _start_server(self, more=""):
        log = self.folder / f"server-{len(self.lives)}.log"
        notes, step = log.with_suffix(".notes"), self._saved_step()
        flags = (
            f"gaussian-policy ppo --port 0 --exp-name soak --seed {self._seed} {more} "
            "--policy.state-keys position --save-every-seconds 5 --no-show-progress-bar "
            f"--algo.global-steps {10**12} --algo.buffer-size 4096 --algo.batch-size 512 "
            # So slowly that there is still something to learn after each of the server's deaths.
            f"--algo.update-epochs 4 --algo.learning-rate {1e-4 / self._minutes}"
        )
        process = self._start((sys.executable, HERE / "soak_witness.py", notes), flags, log)
        self.lives.append(Life(process, log, notes, step))
        listening = re.compile(r"listening on \S+:(\d+);")
        found = self._wait(lambda: listening.search(log.read_text()), "the server listened")
        self._relay.target = int(found[1])

    def _end_server(self, signum):
        life, self._relay.target = self.lives[-1], None
        life.seconds = time.monotonic() - life.began
        life.process.send_signal(signum)
        life.process.wait(PATIENCE_S)
        *lines, _ = (self._run_of(0) / "metrics.jsonl").read_text().split("\n")
        life.metrics = [row for row in map(json.loads, lines) if row["step"] > life.first_step]

    def _wait(self, condition, what):
        """Meanwhile, nothing may end of its own accord."""
        deadline, life = time.monotonic() + PATIENCE_S, self.lives[-1]
        while not (value := condition()):
            for name, process in [("the server", life.process), *self._clients.items()]:
                if process.poll() is not None:
                    who = name if process is life.process else f"client {name}"
                    sys.exit(f"FAILED: {who} exited with {process.returncode}")
            if (now := time.monotonic()) > deadline:
                sys.exit(f"FAILED: {PATIENCE_S} s passed before {what}")
            if now > self._sampled_at + 1:
                pages = int(Path(f"/proc/{life.process.pid}/statm").read_text().split()[1])
                life.memory.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
                self._sampled_at = now
            time.sleep(0.1)
        return value


def _worker_of(client):
    listing = ["pgrep", "--parent", str(client.pid), "--full", "spawn_main"]
    return int(subprocess.run(listing, capture_output=True).stdout or 0)


def _mean_return(rows):
    counts = [row["rollout/episodes"] for row in rows]
    total = sum(n * (row["rollout/reward"] or 0) for n, row in zip(counts, rows, strict=True))
    return total / sum(counts) if any(counts) else np.nan


def _quarters(life):
    return [np.median(part) for part in np.array_split(life.memory, 4)]


def show_lives(lives):
    print("| Life | Seconds | Steps | Return, last 5 updates | Resident MiB, by quarter |")
    print("|---|---|---|---|---|")
    for number, life in enumerate(lives, 1):
        last_step = max((row["step"] for row in life.metrics), default=life.first_step)
        print(
            f"| {number} | {life.seconds:.0f} | {life.first_step:,} to {last_step:,} "
            f"| {_mean_return(life.metrics[-5:]):.1f} "
            f"| {', '.join(f'{x:.1f}' for x in _quarters(life))} |"
        )


def check_learning(soak, seed):
    """Each check yields (holds, what was found)."""
    flags = f"--exp-name eval --seed {10_000 + seed} --total-episodes 1000 --env.pause 0"
    run([BIN / "plugrl", "eval", "runs/soak", *flags.split()], soak.folder)
    end = json.loads((soak.folder / "runs/eval/summary.json").read_text())["mean_return"]
    first_life = soak.lives[0].metrics
    start, at_kill = _mean_return(first_life[:5]), _mean_return(first_life[-5:])
    yield (
        end > max(start / 2, at_kill),
        f"return {start:.1f} at the start, {at_kill:.1f} at the first server kill, "
        f"and {end:.1f} by `plugrl eval` (it must halve the cost, and gain after that kill)",
    )


def check_transitions(soak):
    rows = soak_witness.read([life.notes for life in soak.lives])
    gaps, counts = len(soak_witness.gaps(rows)[0]), soak_witness.audit(rows)
    yield (
        gaps > 0,
        f"the learner received {len(rows):,} transitions, with {gaps:,} gaps in episodes",
    )
    for fault, forged in soak_witness.forgeries(rows).items() if gaps else ():
        is_seen = soak_witness.audit(forged)[fault] > counts[fault]
        control = "found" if is_seen else "MISSED"
        yield is_seen and not counts[fault], f"{counts[fault]} {fault} (a forged one is {control})"


def check_memory(soak):
    # The first quarter has the server's start.
    judged = [_quarters(life) for life in soak.lives if life.seconds >= SHORTEST_LIFE_S]
    if growth := [quarters[3] - quarters[1] for quarters in judged]:
        yield (
            max(growth) <= MOST_GROWTH_MIB,
            f"memory changed by {', '.join(f'{x:+.1f}' for x in growth)} MiB from the second "
            f"quarter of a life to the last (at most {MOST_GROWTH_MIB})",
        )
    if len(judged) < len(soak.lives):
        print(f"Memory is not judged in a life of under {SHORTEST_LIFE_S} s.")


def check_the_rest(soak):
    yield not soak.unrefused, f"{soak.unrefused} senders of garbage were not closed in good order"
    ids = soak.episode_ids()
    twice = sum(len(x) - len(set(x)) for x in ids)
    yield not twice, f"the clients recorded {sum(map(len, ids)):,} episodes, {twice} of them twice"
    logs = [x.name for x in soak.folder.glob("*.log") if "Traceback" in x.read_text()]
    yield not logs, f"logs with a traceback: {', '.join(logs) or 'none'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Logs are in {folder}, and stay if the soak fails.", file=sys.stderr)
    with contextlib.closing(Soak(folder, args.minutes, args.seed)) as soak:
        soak.play()
    faults = ", ".join(f"{count} {kind}" for kind, count in sorted(soak.faults.items()))
    print(f"{args.minutes:g} minutes, {CLIENTS} clients of {ENVS} envs: {faults}\n")
    show_lives(soak.lives)
    print()
    checks = [
        *check_learning(soak, args.seed),
        *check_transitions(soak),
        *check_memory(soak),
        *check_the_rest(soak),
    ]
    for holds, found in checks:
        print(f"{'ok' if holds else 'FAILED'}: {found}")
    if not all(holds for holds, _ in checks):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

"""How soon the client answers `--help` and takes its first step, beside importing Gymnasium."""

import subprocess
import sys
import time

from commands import BIN, ENVIRONMENT, run, serving
from comparison import Row, in_turns

FIRST_STEP = """
import time
from plugrl_env_client.envs.dummy_env import DummyEnv
def step_rows(self, *args, step_rows=DummyEnv.step_rows):
    print("stepped", time.time())
    return step_rows(self, *args)
DummyEnv.step_rows = step_rows
if __name__ == "__main__":
    from plugrl_env_client.cli import main
    main()
"""


def seconds(*command):
    began = time.perf_counter()
    subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def first_step(client):
    """The client's `main`, from a script that makes the env say when it steps."""
    (script := client.path("first_step.py")).write_text(FIRST_STEP)
    began, flags = time.time(), client.command("dummy-v1 --env.max-episode-steps 1")[1:]
    said = run([sys.executable, script, *flags], client.folder)
    return float(said.partition("stepped")[2].split()[0]) - began


def rows(name, repeats):
    program, peer = BIN / "plugrl-run-env-client", "`import gymnasium`"
    with serving("dummy-policy") as client:
        base, listing, flags, step = in_turns(
            5 * repeats,
            lambda: seconds(sys.executable, "-c", "import gymnasium"),
            lambda: seconds(program, "--help"),
            lambda: seconds(program, "dummy-v1", "--help"),
            lambda: first_step(client),
        )
    yield Row("Client `--help`", listing, peer, base, 1 / 2, in_seconds=True)
    yield Row("Client `dummy-v1 --help`", flags, peer, base, None, in_seconds=True)
    yield Row("Client start to its first step", step, peer, base, 1 / 5, in_seconds=True)

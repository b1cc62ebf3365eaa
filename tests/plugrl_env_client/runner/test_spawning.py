"""What a worker gets from the program that starts it."""

import os
import shlex
import textwrap

import pytest

pytestmark = pytest.mark.slow
IMPORTS = """
import ctypes, dataclasses, os, sys
import gymnasium as gym
from plugrl_env_client.cli import main
from plugrl_env_client.envs.probe_env import ProbeConfig, ProbeEnv
from plugrl_env_client.utils.registration import register_env, register_env_config
LIBC, MARK = ctypes.CDLL(None), []
"""
ENV = """
@register_env_config("own-v1")
@dataclasses.dataclass
class Config(ProbeConfig):
    word: str = ""

@register_env("own-v1", max_episode_steps=2)
class Env(ProbeEnv):
    def __init__(self, config, **kwargs):
        super().__init__(config, **kwargs)
        print("built", config.word, SAY, flush=True)
"""
GUARD = 'if __name__ == "__main__":'


def inside(head, body):
    return f"{head}\n{textwrap.indent(body, '    ')}\n"


def start(shell, port, program, env="own-v1 --env.word hi", as_file=True, **variables):
    (shell.folder / "own.py").write_text(IMPORTS + program)
    source = "own.py" if as_file else f"-c {shlex.quote(IMPORTS + program)}"
    return shell.start(f"python {source} {env} --server-port {port} --exp-name a", **variables)


PLAIN, WITH_C = ENV.replace("SAY", "1"), ENV.replace("SAY", "LIBC.abs(-1)")
PROGRAMS = {
    "command": PLAIN + "main()",
    "unguarded": PLAIN + "main()",
    "under the guard": inside(GUARD, PLAIN + "main()"),
    "function": inside("def run():", PLAIN + "main(sys.argv[1:])") + inside(GUARD, "run()"),
    "c library": WITH_C + inside(GUARD, "main()"),
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_an_env_reaches_its_worker_wherever_it_is_registered(shell, dummy_port, kind):
    client = start(shell, dummy_port, PROGRAMS[kind], as_file=kind != "command").wait()
    assert client.out.count("built hi 1") == 1 and "warning" not in client.err
    assert shell.episodes("a", "length") == [(2,)]


def test_an_env_that_cannot_travel_gets_one_line(shell, dummy_port):
    assert "Cannot send own-v1 to a worker" in start(shell, dummy_port, WITH_C + "main()").error()


def test_a_gymnasium_id_that_the_program_registers(shell, dummy_port):
    program = "gym.register('Own-v0', lambda: gym.make('CartPole-v1'), max_episode_steps=3)\nmain()"
    start(shell, dummy_port, program, "gym-v1 --env.name Own-v0", as_file=False).wait()
    assert shell.episodes("a", "length") == [(3,)]


def test_workers_are_fresh_and_share_the_cores_and_the_caller_keeps_its_state(shell, dummy_port):
    said = "MARK, *(os.environ[f'{x}_NUM_THREADS'] for x in ('OMP', 'OPENBLAS', 'MKL', 'NUMBA'))"
    call = """
MARK.append("inherited")
before = dict(os.environ)
try:
    main(sys.argv[1:])
finally:
    assert os.environ == before
"""
    program = ENV.replace("SAY", said) + inside(GUARD, call)
    flags = "own-v1 --env.word hi --num-procs 2"
    client = start(shell, dummy_port, program, flags, MKL_NUM_THREADS="7").wait()
    share = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert client.out.count(f"built hi [] {share} {share} 7 {share}") == 2

"""The client that `RemoteVectorEnv` starts. It is quiet, and ends with the trainer's process."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection

from plugrl_protocol.common.command import Signals, exit_with, parse, specialized
from plugrl_protocol.errors import PlugRLError

_TO_NOTICE_S, _GRACE_S = 2, 60


class OwnClient:
    """Brings `num_envs` envs unless its flags say otherwise, and no fewer if it `is_alone`."""

    def __init__(self, args: Sequence[str], url: str, num_envs: int, is_alone: bool) -> None:
        # Not a child of `multiprocessing`, which would import the trainer's script and libraries.
        self._pipe, theirs = multiprocessing.Pipe()
        self._pipe.send((url, num_envs, is_alone))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), *args],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # To outlast a Ctrl-C that the trainer handles.
            )
        self._error = ""

    def failure(self) -> str | None:
        """Why it has ended, if it has."""
        if (code := self._process.poll()) is None:
            return None
        with contextlib.suppress(EOFError, OSError):
            self._error = self._pipe.recv() if self._pipe.poll() else self._error
        return self._error or f"It exited with {code}"

    def close(self) -> None:
        """Call once the server has told it to stop."""
        steps = (_TO_NOTICE_S, self._process.terminate), (_GRACE_S, self._process.kill)
        for seconds, urge in steps:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            urge()
        self._process.wait()
        self._pipe.close()


def _play(args: Sequence[str], url: str, num_envs: int, is_alone: bool) -> None:
    from plugrl_env_client.cli import PROG, choose_family
    from plugrl_env_client.config import ClientConfig
    from plugrl_env_client.runner.client import run_client

    family = choose_family(args, "client='<env-id>'", "")
    schema, prog = specialized(ClientConfig, family.config_class), f"{PROG} {family.uid}"
    flags = [*args[1:], "--server-host", url]
    share = -(-num_envs // parse(schema, flags, prog).num_procs)
    config = parse(schema, ["--num-envs", str(share), *flags], prog)
    if is_alone and config.num_envs < share:
        raise PlugRLError(
            f"--num-envs {config.num_envs} is too few for {num_envs} envs; leave it out, "
            "or give a port for other clients to join at"
        )
    with Signals().held() as signals:
        run_client(family, config, signals, quiet=True)


def _run(args: Sequence[str]) -> None:
    pipe = Connection(int(args[0]))
    orders = pipe.recv()

    def follow() -> None:
        pipe.poll(None)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, daemon=True).start()
    try:
        _play(args[1:], *orders)
    except (PlugRLError, OSError) as error:
        pipe.send(str(error))  # The trainer raises it: a notebook would not show our stderr.
        sys.exit(1)


if __name__ == "__main__":
    exit_with(_run, None)

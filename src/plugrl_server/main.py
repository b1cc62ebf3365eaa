"""A whole run of the server, from taking its port to closing its connections."""

import contextlib
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_protocol import messages
from plugrl_protocol.common.command import Interrupted, Signals
from plugrl_protocol.common.console import say
from plugrl_protocol.common.processes import Post, reuse_freed_memory
from plugrl_protocol.common.run_folder import RUNS, RunFolder
from plugrl_protocol.switchboard import Switchboard
from plugrl_server import checkpoints
from plugrl_server.archive import checkpoint_folder
from plugrl_server.config import ServerConfig
from plugrl_server.metrics import METRICS, TENSORBOARD
from plugrl_server.run import Run
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.server import Server


def results_in(run: Path, saved_in: Path) -> list[Path]:
    """What a server leaves in a run's folder, and in that of its checkpoints."""
    best = run / checkpoints.BEST
    link = [best] if best.is_symlink() else []  # A folder of that name is the user's.
    return [run / METRICS, run / TENSORBOARD, *link, *checkpoints.steps_in(saved_in)]


def run_for_roster(
    config: ServerConfig[Any, Any], roster: int, signals: Signals, post: Post
) -> None:
    """As the child of a command that starts `roster` workers once it has been posted the port."""
    # Collections take a fifth of JAX's start, and no stranger can leave garbage here.
    gc.set_threshold(50_000)
    run_server(config, signals, roster, on_port=post)


def run_server(
    config: ServerConfig[Any, Any],
    signals: Signals,
    roster: int | None = None,
    on_port: Callable[[int], None] | None = None,
) -> None:
    reuse_freed_memory()
    label = f"{config.policy.name}-{config.algo.name}"
    saved_in = RUNS / config.name_run(label) / checkpoint_folder(config)
    folder = RunFolder(config, "server", label, lambda run: results_in(run, saved_in))
    listener = Listener(config)
    with contextlib.closing(listener), folder.claimed():
        # JAX takes a while to start. Clients can connect meanwhile, and build their envs.
        board = Switchboard(config.buffered_bytes)
        board.listen(listener.fileno(), listener.accept)
        farewell = messages.SERVER_ERROR, messages.FAULT
        try:
            if on_port is not None:
                on_port(listener.port)
            with signals.impatient():
                run = Run(config, folder, roster)
            with contextlib.closing(run):
                if roster is None:
                    # Earlier results stay until a client shows that this run can start.
                    if not folder.has_results:
                        run.record()
                    how = " with TLS" if config.tls_cert else ""
                    say(f"Server listening on {listener.address}{how}; files go to {folder.path}")
                # Casts are checked afterwards.
                with np.errstate(over="ignore", invalid="ignore"), signals.impatient():
                    Server(board, run, config, signals).serve()
            farewell = messages.GOING_AWAY, messages.STOP
        except Interrupted:
            farewell = messages.GOING_AWAY, ""
            raise
        finally:
            board.close(*farewell)

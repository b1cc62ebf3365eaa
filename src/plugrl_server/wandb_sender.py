"""The process that talks to Weights & Biases. It reads the rows of metrics from its stdin."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

_ORPHAN_S = 120


def settings_in(folder: Path) -> dict[str, Any]:
    """The server's flags, and what is known of the envs if their client shares the folder."""
    server = json.loads((folder / "server_config.json").read_bytes())
    settings = server["settings"] | {"env": {"id": server["env"]}, "versions": server["versions"]}
    settings["policy"]["name"], settings["algo"]["name"] = server["policy"], server["algorithm"]
    with contextlib.suppress(OSError, ValueError, KeyError):
        client = json.loads((folder / "client_config.json").read_bytes())["settings"]
        settings["env"] |= client["env"]
        settings |= {name: client[name] for name in ("num_envs", "num_procs", "runner")}
    return settings


def send(about: dict[str, Any], rows: "SimpleQueue[bytes]", tell: Any) -> None:
    import wandb

    folder = Path(about["dir"])
    quiet = wandb.Settings(console="off", silent=True)
    run = wandb.init(**about, config=settings_in(folder), resume="allow", settings=quiet)
    # Its own step may never go back, as ours does when a run resumes.
    run.define_metric("*", step_metric="step")
    tell(url="offline" if run.offline else run.url)
    for count, line in enumerate(iter(rows.get, b"")):
        if not count:  # The client writes its settings only once its envs step.
            run.config.update(settings_in(folder), allow_val_change=True)
        run.log({key: value for key, value in json.loads(line).items() if value is not None})
    run.config.update(settings_in(folder), allow_val_change=True)
    run.finish()


def _read(source: Any, rows: "SimpleQueue[bytes]") -> None:
    for line in source:
        if line.endswith(b"\n"):
            rows.put(line)
    rows.put(b"")
    time.sleep(_ORPHAN_S)  # A server that was killed cannot end a sender that hangs.
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    # The pipes move aside, so that wandb and its children can neither prompt nor print on them.
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def tell(**news: str) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(news), file=answers, flush=True)

    rows: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read, args=(source, rows), daemon=True).start()
    try:
        send(json.loads(sys.argv[1]), rows, tell)
    except (Exception, SystemExit) as error:
        tell(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

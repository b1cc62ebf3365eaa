"""The Ray actor that holds a worker's resources on a node, and starts it there.

The worker is a process of its own, as on one machine. So signals reach it, it can be killed while
it holds the GIL, and its crash is told apart from the loss of its node.
"""

import contextlib
import fcntl
import os
import pickle
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from plugrl_protocol.common.command import Signals
from plugrl_protocol.common.processes import Post, launch

_WAIT_S = 0.25
_BATCH_BYTES = 2**22
_PREFIX, _CLAIMED = "plugrl-worker-", ".claimed"


class Keeper:
    def __init__(self) -> None:
        self._worker: Any = None
        self._cleanup = contextlib.ExitStack()
        sys.modules["__main__"] = types.ModuleType("__main__")  # Or each worker would import Ray.

    def start(self, name: str, work: bytes, variables: dict[str, str]) -> str:
        """Returns which process it is, and where."""
        import ray  # Not at the top, since the worker imports this file too.

        self.clear()
        os.environ.update(variables)
        gpu = next(map(str, ray.get_gpu_ids()), "")
        arguments = work, self._new_folder(), gpu
        self._pipe, self._worker = launch(name, "spawn", _run, arguments)
        for step in self._pipe.close, self._worker.join, self._worker.kill:
            self._cleanup.callback(step)
        return f"{self._worker.pid} on {ray.util.get_node_ip_address()}"

    def exchange(self, answers: bool, terminates: bool) -> tuple[list[bytes], int | None]:
        """What the worker has posted, and after the last of that its exit code."""
        if self._worker is None:
            raise ProcessLookupError("Ray has restarted its actor")
        if answers:
            with contextlib.suppress(ConnectionError):
                self._pipe.send(None)
        if terminates:
            self._worker.terminate()
        posted: list[bytes] = []
        size, code = 0, self._worker.exitcode
        try:
            while size < _BATCH_BYTES and self._pipe.poll(0 if posted else _WAIT_S):
                posted.append(self._pipe.recv_bytes())
                size += len(posted[-1])
        except (EOFError, OSError):
            self._worker.join(0 if posted else _WAIT_S)
            code = self._worker.exitcode
        return posted, None if posted else code

    def clear(self) -> None:
        self._cleanup.close()

    def _new_folder(self) -> Path:
        """Ray kills an actor without warning, so this also removes the folders that none holds."""
        for claim in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_CLAIMED}"):
            with contextlib.suppress(OSError), claim.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(claim.parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        fcntl.flock(self._cleanup.enter_context((folder / "new").open("w")), fcntl.LOCK_EX)
        (folder / "new").rename(folder / _CLAIMED)
        return folder


def _run(work: bytes, folder: Path, gpu: str, signals: Signals, post: Post) -> None:
    pickle.loads(work)(folder, gpu, signals, post)

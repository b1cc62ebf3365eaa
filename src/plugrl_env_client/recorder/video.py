"""mp4 files, through the ffmpeg that imageio-ffmpeg finds."""

import functools
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from plugrl_env_client.recorder.files import viewable
from plugrl_protocol.errors import PlugRLError, missing_extra

# Browsers play H.264 in yuv420p, which needs even sides. One thread leaves the cores to the envs.
_OUTPUT = (
    "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p "
    "-threads 1 -movflags +faststart"
)
STALL_S = 60.0


class EncoderError(Exception):
    pass


def _stalled() -> EncoderError:
    return EncoderError(f"ffmpeg did nothing for {STALL_S:g} s")


@functools.cache
def find_ffmpeg() -> str:
    if reason := missing_extra("video", ["imageio_ffmpeg"]):
        raise PlugRLError(f"Videos need ffmpeg: {reason}")
    import imageio_ffmpeg

    try:
        named = imageio_ffmpeg.get_ffmpeg_exe()
    except RuntimeError as error:
        raise PlugRLError(f"Videos need ffmpeg: {error}") from None
    if (program := shutil.which(named)) is None:
        raise PlugRLError(
            f"Videos need ffmpeg, but {named} is no program; check IMAGEIO_FFMPEG_EXE"
        )
    return program


class Video:
    """imageio-ffmpeg's own writer is not used, because it ignores how ffmpeg exits."""

    def __init__(self, file: Path, first: np.ndarray, fps: float) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._file, self._shape = file, first.shape
        height, width, *colors = viewable(first).shape
        source = (
            f"-f rawvideo -pix_fmt {'rgb24' if colors else 'gray'} -s {width}x{height} -r {fps}"
        )
        options = f"-v error -y {source} -i - {_OUTPUT}".split()
        self._complaints = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115
        # In a session of its own, so that Ctrl-C reaches only us, and the file is still finished.
        self._ffmpeg = subprocess.Popen(
            [find_ffmpeg(), *options, f"file:{file}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._complaints,
            start_new_session=True,
            bufsize=0,
        )
        assert self._ffmpeg.stdin is not None
        self._pipe = self._ffmpeg.stdin
        os.set_blocking(self._pipe.fileno(), False)
        self._room = select.poll()
        self._room.register(self._pipe, select.POLLOUT)

    def add(self, frame: np.ndarray) -> None:
        if frame.shape != self._shape:
            raise EncoderError(f"the frames changed from {self._shape} to {frame.shape}")
        left = np.ascontiguousarray(viewable(frame)).data.cast("B")
        try:
            while left:
                if not self._room.poll(STALL_S * 1000):
                    raise _stalled()
                left = left[self._pipe.write(left) or 0 :]
        except BrokenPipeError:
            raise self._failure() from None

    def finish(self) -> None:
        if self._end() or not self._file.exists():
            raise self._failure()
        self._complaints.close()

    def discard(self) -> None:
        self._ffmpeg.kill()
        self._end()
        self._complaints.close()
        self._file.unlink(missing_ok=True)

    def _end(self) -> int:
        self._pipe.close()
        try:
            return self._ffmpeg.wait(STALL_S)
        except subprocess.TimeoutExpired:
            raise _stalled() from None

    def _failure(self) -> EncoderError:
        code = self._end()
        self._complaints.seek(0)
        said = " ".join(self._complaints.read(300).decode(errors="replace").split())
        return EncoderError(f"ffmpeg exited with {code}{': ' if said else ''}{said}")

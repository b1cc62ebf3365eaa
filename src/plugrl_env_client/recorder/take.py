"""The files of one recording, made on the writer's thread in a folder that is not yet in place."""

import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_env_client.recorder.files import as_files, only_row, safe_name, statistics, write_files
from plugrl_env_client.recorder.spool import Spool
from plugrl_env_client.recorder.video import EncoderError, Video
from plugrl_env_client.runner.painter import Frames
from plugrl_protocol.common.json_files import json_encoder
from plugrl_protocol.observation import Observation


class Take:
    """With `spools_frames`, frames wait on disk, and no encoder runs until the take is kept."""

    def __init__(self, folder: Path, fps: float, spools_frames: bool = False) -> None:
        self.folder = folder
        self.problem: str | None = None
        self.is_lost = False
        self.is_done = False
        self.statistics: dict[str, Any] | None = None
        self._fps, self._spools_frames = fps, spools_frames
        self._videos: dict[str, Video | None] = {}
        self._frames: dict[str, Spool] = {}
        self._steps: dict[str, Spool] = {}
        self._texts: list[str] = []

    def add_frames(self, frames: Frames) -> None:
        for key, frame in frames.items():
            if self._spools_frames:
                self._spool(self._frames, key, frame)
            else:
                self._encode(key, [frame])

    def add_step(self, observation: Observation, outcome: dict[str, np.ndarray]) -> None:
        """An observation, with the action that led to it and what came of that."""
        images, states, text = only_row(observation)
        self._texts.append(text)
        arrays = {f"images/{safe_name(key)}": image for key, image in images.items()}
        arrays |= {f"states/{safe_name(key)}": state for key, state in states.items()}
        for name, array in (arrays | outcome).items():
            self._spool(self._steps, name, array)

    def add_ends(self, first: Observation, last: Observation, info: Any, describe: bool) -> None:
        files = {"obs/last/info.json": json_encoder.encode(info)}
        for end, observation in ("first", first), ("last", last):
            files |= {f"obs/{end}/{name}": x for name, x in as_files(observation).items()}
        write_files(self.folder, files)
        if describe:
            self.statistics = {"first": statistics(first), "last": statistics(last)}

    def finish(self) -> None:
        for key, spool in self._frames.items():
            self._encode(key, spool.drain(), finish=True)
        for key in self._videos.keys() - self._frames.keys():
            self._encode(key, [], finish=True)
        if self._steps:
            with zipfile.ZipFile(
                self.folder / "trajectory.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
            ) as archive:
                for name, spool in self._steps.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        spool.drain_as_npy(member)
                with archive.open("text.npy", "w", force_zip64=True) as member:
                    np.save(member, np.array(self._texts))
        self.is_done = True

    def discard(self) -> None:
        self.is_lost = True
        try:
            for video in filter(None, self._videos.values()):
                video.discard()
        finally:
            self._videos.clear()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.is_done = True

    def _spool(self, spools: dict[str, Spool], name: str, array: np.ndarray) -> None:
        if name not in spools:
            spools[name] = Spool(self.folder, array)
        spools[name].append(array)

    def _encode(self, key: str, frames: Iterable[np.ndarray], finish: bool = False) -> None:
        """A failed video costs only itself."""
        videos = self._videos
        try:
            for frame in frames:
                if key not in videos:
                    videos[key] = Video(
                        self.folder / "images" / f"{safe_name(key)}.mp4", frame, self._fps
                    )
                if video := videos[key]:
                    video.add(frame)
            if finish and (video := videos[key]):
                video.finish()
        except EncoderError as error:
            self.problem = str(error)
            if video := videos[key]:
                video.discard()
            videos[key] = None

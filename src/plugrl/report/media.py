"""Which recordings the page shows, and which of them it carries inside."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from plugrl.report.episodes import Row
from plugrl.report.runs import Run

BUDGET_MB = 24
_EPISODES_A_PAGE, _FEWEST_A_RUN, _TILED_A_RUN = 24, 3, 4


@dataclass
class Clip:
    """A video, or an image of an episode that was not filmed."""

    path: Path
    episode: Row | None
    """None for a tiled video of all envs."""
    moment: str = ""
    """`first` or `last` for an image."""
    url: str = ""
    is_embedded: bool = False

    @property
    def camera(self) -> str:
        return unquote(self.path.stem)


@dataclass
class Gallery:
    run: Run
    clips: list[Clip]
    hidden_episodes: int
    hidden_tiled: int


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def galleries_of(runs: list[Run], page_folder: Path) -> list[Gallery]:
    filmed = sum(bool(run.episodes.recorded) for run in runs)
    most = max(_EPISODES_A_PAGE // max(filmed, 1), _FEWEST_A_RUN)
    galleries = [_gallery(run, most) for run in runs]
    clips = [clip for gallery in galleries for clip in gallery.clips]
    left = BUDGET_MB * 10**6
    for size, index in sorted((clip.path.stat().st_size, i) for i, clip in enumerate(clips)):
        clip, left = clips[index], left - size
        clip.is_embedded = left >= 0
        if clip.is_embedded:
            clip.url = data_uri(clip.path.read_bytes(), "image/png" if clip.moment else "video/mp4")
        else:
            relative = os.path.relpath(clip.path.resolve(), page_folder.resolve())
            clip.url = quote(os.fsencode(relative))
    return [gallery for gallery in galleries if gallery.clips or gallery.hidden_episodes]


def _gallery(run: Run, most: int) -> Gallery:
    rows = sorted(run.episodes.recorded, key=lambda row: row.episode)
    picks = np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)
    shown = [clips for pick in picks if (clips := _clips(run.folder, rows[pick]))]
    tiled = _files(run.folder, "rollout/proc_*/videos/full*/images/*.mp4")
    clips = [clip for clips in shown for clip in clips]
    clips += [Clip(path, None) for path in tiled[:_TILED_A_RUN]]
    return Gallery(run, clips, len(rows) - len(shown), len(tiled[_TILED_A_RUN:]))


def _clips(run_folder: Path, row: Row) -> list[Clip]:
    relative = Path(row.recording)
    # The page gets passed on, so a row must not draw in files from elsewhere.
    if relative.is_absolute() or ".." in relative.parts or "\0" in row.recording:
        return []
    folder = run_folder / relative
    return [Clip(path, row) for path in _files(folder, "images/*.mp4")] or [
        Clip(path, row, moment)
        for moment in ("first", "last")
        for path in _files(folder, f"obs/{moment}/images/*.png")
    ]


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.is_file() and path.stat().st_size)

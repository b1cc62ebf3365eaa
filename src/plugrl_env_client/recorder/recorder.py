"""Chooses episodes as they start, and copies what they show for the writer."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plugrl_env_client.config import RecorderConfig
from plugrl_env_client.envs.base_env import Observation, StepResult
from plugrl_env_client.recorder.take import Take
from plugrl_env_client.recorder.writer import Writer
from plugrl_env_client.runner import info as infos
from plugrl_env_client.runner.painter import Frames, Painter
from plugrl_env_client.runner.reports import Recording, Reporter
from plugrl_env_client.runner.rows import Ended
from plugrl_protocol.common.command import Signals
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.rows import Rows, any_of

if TYPE_CHECKING:
    from plugrl_env_client.recorder.mosaic import Mosaic

_OUTCOME = "actions", "rewards", "terminated", "truncated"
_LIVE_TAKES = 4
"""Episodes that feed an encoder as they run. Others are encoded one at a time when they end."""


@dataclass
class _Watch:
    number: int
    take: Take
    first: Observation
    is_live: bool
    snapshots: list[np.ndarray] | None
    """What to draw once the episode is kept, if the env can do that."""


class Recorder:
    def __init__(
        self,
        config: RecorderConfig,
        staging: Path,
        num_envs: int,
        painter: Painter,
        reporter: Reporter,
        signals: Signals,
    ) -> None:
        self.counting: tuple[int, int] | None = None
        """The plan's first id and stride, by which a re-run or resumed episode keeps its number."""
        self._starts = 0
        self.keeps_actions = config.record_trajectory
        self._config, self._painter, self._reporter = config, painter, reporter
        # The encoders of a worker that was killed may still be writing to its folders.
        self._folders = (staging / f"{os.getpid()}-{count}" for count in itertools.count())
        self._writer = Writer(staging.parent.parent, signals)
        self._frequency = config.frequency
        self._films = config.record_video and self._frequency > 0
        self._watched = np.zeros(num_envs, bool)
        self._watches: dict[int, _Watch] = {}
        self._written: list[tuple[Take, Recording]] = []
        self._step: tuple[Rows, Observation, dict[str, Any]] | None = None
        self._mosaic: Mosaic | None = None
        self._has_started = False
        if config.record_full_rollout:
            from plugrl_env_client.recorder import mosaic

            self._full = self._new_take()
            self._mosaic = mosaic.Mosaic(num_envs, functools.partial(self._film, self._full))

    def started(self, slots: np.ndarray, ids: np.ndarray, batch: Observation) -> None:
        """`batch` is what `reset` returned."""
        is_first, self._has_started = not self._has_started, True
        must_draw = is_first and self._config.films and not batch.images
        if must_draw and not self._painter.draw_one(int(slots[0])):
            raise PlugRLError("There is nothing to film: the env has no images, and draws none")
        if self._frequency:
            if any_of(self._watched[slots]):
                self._drop(slots)  # Broken off, and now starting again.
            if self.counting is None:
                numbers = np.arange(1, len(ids) + 1) + self._starts
                self._starts += len(ids)
            else:
                numbers = (ids - self.counting[0]) // self.counting[1] + 1
            if len(chosen := (numbers % self._frequency == 0).nonzero()[0]):
                with self._timed():
                    for slot, number in zip(
                        slots[chosen].tolist(), numbers[chosen].tolist(), strict=True
                    ):
                        self._watch(slot, number, batch.take(np.array([slot])))
        if self._mosaic is not None and is_first:
            with self._timed():
                for slot in slots.tolist():
                    self._mosaic.update(
                        slot, _frames(self._whole(batch.take(np.array([slot])), slot))
                    )

    def _watch(self, slot: int, number: int, seen: Observation) -> None:
        live = sum(watch.is_live for watch in self._watches.values()) if self._films else 0
        is_live = self._films and not self._config.failures_only and live < _LIVE_TAKES
        waits = self._films and not is_live and self._painter.takes_snapshots and not seen.images
        # Frames that the policy sees, and the trajectory keeps, must be drawn at once anyway.
        waits = waits and not (self.keeps_actions and self._painter.sends_frames)
        take = self._new_take(spools_frames=not (is_live or waits))
        self._watches[slot] = watch = _Watch(number, take, seen, is_live, [] if waits else None)
        self._watched[slot] = True
        if not waits:
            watch.first = self._whole(seen, slot)
        self._follow(watch, slot, seen, None if waits else watch.first, {})

    def stepped(
        self, rows: Rows, playing: np.ndarray, actions: np.ndarray, result: StepResult
    ) -> None:
        self._step = rows, result[0], result[4]
        if self._mosaic is not None:
            shown = playing[rows.at]
        elif not ((self._films or self.keeps_actions) and any_of(self._watched[rows.at])):
            return
        else:
            shown = playing[rows.at] & self._watched[rows.at]
        with self._timed():
            for position in shown.nonzero()[0].tolist():
                slot, seen = int(rows.ids[position]), result[0].take(np.array([position]))
                watch = self._watches.get(slot)
                films_now = watch is not None and self._films and watch.snapshots is None
                whole = self._whole(seen, slot) if films_now or self._mosaic else None
                if self._mosaic is not None and whole is not None:
                    self._mosaic.update(slot, _frames(whole))
                if watch is not None:
                    columns = zip(_OUTCOME, (actions, *result[1:4]), strict=True)
                    outcome = {name: np.array(x[position]) for name, x in columns}
                    self._follow(watch, slot, seen, whole, outcome)

    def _follow(
        self,
        watch: _Watch,
        slot: int,
        seen: Observation,
        whole: Observation | None,
        outcome: Frames,
    ) -> None:
        """Keep one moment of an episode. `whole` is `seen` with its frames, if they are drawn."""
        if watch.snapshots is not None:
            watch.snapshots.append(self._painter.snapshot(slot))
        elif self._films and whole is not None:
            self._film(watch.take, _frames(whole))
        if self.keeps_actions:
            sent = (whole or self._whole(seen, slot)) if self._painter.sends_frames else seen
            size = sum(image.nbytes for image in sent.images.values())
            self._writer.submit(watch.take, watch.take.add_step, sent, outcome, size=size)

    def finished(self, ended: Ended) -> Ended:
        """Returns the episodes that are not recorded. The others' rows wait for their files."""
        if not any_of(watched := self._watched[ended.slots]):
            return ended
        with self._timed():
            if self._config.failures_only:
                self._drop(ended.slots[ended.success == 1])
                watched = self._watched[ended.slots]
            for index in watched.nonzero()[0].tolist():
                self._keep(ended.take(np.array([index])))
            return ended.take((~watched).nonzero()[0])

    def _keep(self, episode: Ended) -> None:
        assert self._step is not None
        (rows, batch, info), slot = self._step, int(episode.slots[0])
        watch, self._watched[slot] = self._watches.pop(slot), False
        take, position = watch.take, np.flatnonzero(rows.ids == slot)
        recording = Recording(
            f"sampled/ep_{watch.number:06d}/env_{slot:03d}", episode, watch.number
        )
        self._written.append((take, recording))
        first, last = watch.first, self._whole(batch.take(position), slot)
        for index, snapshot in enumerate(watch.snapshots or ()):
            self._writer.check_signals()
            if take.is_lost or self._writer.has_given_up:
                break
            drawn = Observation(self._painter.draw_snapshot(snapshot), first.states, first.text)
            first = first if index else drawn
            self._film(take, _frames(drawn))
        details = infos.of_row(info, rows.count, int(position[0]))
        size = sum(image.nbytes for image in last.images.values()) * 2
        self._writer.submit(
            take, _wrap_up, take, first, last, details, self._config.record_obs_stats, size=size
        )

    def _drop(self, slots: np.ndarray) -> None:
        for slot in slots[self._watched[slots]].tolist():
            take, self._watched[slot] = self._watches.pop(slot).take, False
            self._writer.submit(take, take.discard)

    def hand_over(self, everything: bool = False, wait: bool = False) -> None:
        """Pass the recordings that are written, with their rows, to the reporter."""
        if wait and self._written:
            with self._timed():
                self._writer.drain()
        waiting = []
        for take, recording in self._written:
            if take.is_done or everything:
                recording.problem = take.problem or (
                    None if take.is_done else "the run was stopped"
                )
                recording.staged = take.folder if take.is_done and not take.is_lost else None
                recording.statistics = take.statistics
                self._reporter.recordings.append(recording)
            else:
                waiting.append((take, recording))
        self._written = waiting

    def close(self) -> None:
        with self._timed():
            self._drop(self._watched.nonzero()[0])
            if self._mosaic is not None and self._has_started:
                self._mosaic.flush()
                self._writer.submit(self._full, self._full.finish)
                self._written.append((self._full, Recording("videos/full")))
            self._writer.drain()
        self.hand_over(everything=True)

    def _new_take(self, spools_frames: bool = False) -> Take:
        return Take(next(self._folders), self._config.video_fps, spools_frames)

    def _whole(self, seen: Observation, slot: int) -> Observation:
        return Observation(seen.images | self._painter.draw_one(slot), seen.states, seen.text)

    def _film(self, take: Take, frames: Frames) -> None:
        size = sum(frame.nbytes for frame in frames.values())
        self._writer.submit(take, take.add_frames, frames, size=size)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        timing = self._reporter.progress.timing
        began = time.perf_counter() - timing.render_s
        yield
        timing.record_s += time.perf_counter() - timing.render_s - began


def _frames(observation: Observation) -> Frames:
    return {key: image[0] for key, image in observation.images.items()}


def _wrap_up(take: Take, *ends: Any) -> None:
    take.add_ends(*ends)
    take.finish()

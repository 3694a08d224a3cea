"""Writes the frames of a run's videos, in order: tracks first, then views and rows, then clips."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

import pyarrow as pa

from ..files import atomic
from ..media import views
from ..media.inputs import Stamp
from ..results import Result, Settings
from ..stages.track import Tracker
from . import encoding
from .folder import RunFolder
from .stores import view_reader


@dataclass
class VideoState:
    """One video, so far."""

    source: str
    tracker: Tracker
    faces: int = 0
    error: str | None = None
    finished: bool = False
    shown: dict[int, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))


class VideoWriter:
    def __init__(self, run: RunFolder, settings: Settings, clips: bool) -> None:
        self._run, self._settings, self._clips = run, settings, clips
        self._reel: VideoState | None = None

    def add(self, frames: list[tuple[Stamp, Result]]) -> Iterator[tuple[VideoState, list[Result]]]:
        """Gives each video that these frames took further, with what they gave."""
        for (stamp, source), group in groupby(frames, lambda frame: (frame[0], frame[1].source)):
            video, results = self._reel or self._begin(source), []
            for _, result in group:
                tracker, result = video.tracker.after(result, self._settings.best_per_track)
                video.error = video.error or result.error
                results.append(replace(result, error=None))
                if result.frame is None:
                    video.finished = True
                    video.tracker = video.tracker._replace(tracks=())
                else:
                    video.tracker = tracker
            with_faces = [(stamp, result) for result in results if result.faces]
            entries, rows = encoding.place(
                self._run, encoding.draft(self._run.store, with_faces, False)
            )
            self._run.put_rows(rows, {source: (stamp, video.tracker)})
            video.faces += sum(len(entry.names) for entry in entries)
            video.error = video.error or next(
                (entry.error for entry in entries if entry.error), None
            )
            self._note(video, rows)
            self._reel = None if video.finished else video
            if video.finished:
                self._finish(video, stamp)
            yield video, results

    def _begin(self, source: str) -> VideoState:
        video = VideoState(source, self._run.unfinished.get(source, Tracker()))
        if self._clips and source in self._run.unfinished:
            for table in self._run.manifest.tables("source", "track", "frame", "time", "output"):
                self._note(video, table)
        return video

    def _note(self, video: VideoState, rows: pa.Table) -> None:
        for row in (
            rows.select(["source", "track", "frame", "time", "output"]).to_pylist()
            if self._clips
            else ()
        ):
            if row["source"] == video.source and row["output"]:
                time = row["frame"] / 25 if row["time"] is None else row["time"]
                video.shown[row["track"]].append((time, row["output"]))

    def _finish(self, video: VideoState, stamp: Stamp) -> None:
        if video.shown:
            from ..media import clips

            self._run.save()
            read = view_reader(self._run.folder)
            for track, shown in video.shown.items():
                path = self._run.folder / (name := views.clip_path(video.source, track))
                (times, outputs) = zip(*shown, strict=True)
                if self._run.store.is_blocked(name):
                    video.error = f"another file is in the way of its clip: {name}"
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic(whole := self._run.store.scratch("clip.mp4")) as draft:
                    clips.write(draft, list(times), map(read, outputs), self._settings.size)
                whole.replace(path)
        # A video with faces needs no row of its own, unless it has an error to tell.
        own = [(stamp, Result(video.source, error=video.error))] * bool(
            video.error or not video.tracker.begun
        )
        self._run.put_rows(encoding.draft(self._run.store, own, False).rows, {video.source: None})

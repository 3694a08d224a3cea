"""Writes the frames of a run's videos, in order: tracks first, then views and rows, then clips."""

import errno
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

import pyarrow as pa

from ..errors import cause_of
from ..files import atomic
from ..media import views
from ..media.frames import seconds_of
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
    path: str | None = None  # once it is finished
    shown: dict[int, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))


class VideoWriter:
    def __init__(self, run: RunFolder, settings: Settings, clips: bool) -> None:
        self._run, self._settings, self._clips = run, settings, clips
        self._open: dict[str, VideoState] = {}

    def add(self, frames: list[encoding.Filmed]) -> Iterator[tuple[VideoState, list[Result]]]:
        """Gives each video that these frames took further, with what they gave."""
        for (stamp, source), group in groupby(frames, lambda f: (f.stamp, f.result.source)):
            video, results = self._open.pop(source, None) or self._begin(source), []
            for filmed in group:
                video.path = filmed.path
                video.tracker, result = video.tracker.after(filmed.result, self._settings)
                video.error = video.error or result.error
                results.append(replace(result, error=None))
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
            if video.path:
                self._finish(video, video.path, stamp)
            else:
                self._open[source] = video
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
                time = seconds_of(row["frame"], row["time"])
                video.shown[row["track"]].append((time, row["output"]))

    def _finish(self, video: VideoState, source: str, stamp: Stamp) -> None:
        if video.shown:
            self._run.save()
            self._write_clips(video, source)
        # A video with faces needs no row of its own, unless it has an error to tell.
        tracker, own = video.tracker, []
        if video.error or not tracker.begun or 0 < tracker.left_out == tracker.seen:
            own.append((stamp, Result(video.source, error=video.error, left_out=tracker.left_out)))
        self._run.put_rows(encoding.draft(self._run.store, own, False).rows, {video.source: None})

    def _write_clips(self, video: VideoState, source: str) -> None:
        import av

        from ..media import clips

        read = view_reader(self._run.folder)
        for track, shown in video.shown.items():
            path = self._run.folder / (name := views.clip_path(video.source, track))
            (times, outputs) = zip(*shown, strict=True)
            if self._run.store.is_blocked(name):
                video.error = f"another file is in the way of its clip: {name}"
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with atomic(whole := self._run.store.scratch("clip.mp4")) as draft:
                    clips.write(draft, source, list(times), map(read, outputs), self._settings.size)
            except av.FFmpegError as error:
                if error.errno == errno.ENOSPC:
                    raise
                video.error = f"{name} could not be made: {cause_of(error)}"
                continue
            whole.replace(path)

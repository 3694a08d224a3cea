"""Writes the frames of a run's videos, in order: tracks first, then views and rows, then clips."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

import pyarrow as pa

from .. import views
from ..files import atomic
from ..inputs import Stamp
from ..results import Result, Settings
from ..video.tracking import Tracker
from . import drafting
from .folder import RunFolder
from .stores import view_reader


@dataclass
class Reel:
    """One video, so far."""

    source: str
    tracker: Tracker
    faces: int = 0
    error: str | None = None
    finished: bool = False
    shown: dict[int, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))


class Reels:
    def __init__(self, run: RunFolder, settings: Settings, clips: bool) -> None:
        self._run, self._settings, self._clips = run, settings, clips
        self._reel: Reel | None = None

    def add(self, frames: list[tuple[Stamp, Result]]) -> Iterator[tuple[Reel, list[Result]]]:
        """Gives each video that these frames took further, with what they gave."""
        for (stamp, source), group in groupby(frames, lambda frame: (frame[0], frame[1].source)):
            reel, results = self._reel or self._begin(source), []
            for _, result in group:
                tracker, result = reel.tracker.after(result, self._settings.best_per_track)
                reel.error = reel.error or result.error
                results.append(replace(result, error=None))
                if result.frame is None:
                    reel.finished = True
                    reel.tracker = reel.tracker._replace(tracks=())
                else:
                    reel.tracker = tracker
            with_faces = [(stamp, result) for result in results if result.faces]
            entries, rows = drafting.place(
                self._run, drafting.draft(self._run.store, with_faces, False)
            )
            self._run.put_rows(rows, {source: (stamp, reel.tracker)})
            reel.faces += sum(len(entry.names) for entry in entries)
            reel.error = reel.error or next((entry.error for entry in entries if entry.error), None)
            self._note(reel, rows)
            self._reel = None if reel.finished else reel
            if reel.finished:
                self._finish(reel, stamp)
            yield reel, results

    def _begin(self, source: str) -> Reel:
        reel = Reel(source, self._run.unfinished.get(source, Tracker()))
        if self._clips and source in self._run.unfinished:
            for table in self._run.manifest.tables("source", "track", "frame", "time", "output"):
                self._note(reel, table)
        return reel

    def _note(self, reel: Reel, rows: pa.Table) -> None:
        for row in (
            rows.select(["source", "track", "frame", "time", "output"]).to_pylist()
            if self._clips
            else ()
        ):
            if row["source"] == reel.source and row["output"]:
                time = row["frame"] / 25 if row["time"] is None else row["time"]
                reel.shown[row["track"]].append((time, row["output"]))

    def _finish(self, reel: Reel, stamp: Stamp) -> None:
        if reel.shown:
            from ..video import clips

            self._run.save()
            read = view_reader(self._run.folder)
            for track, shown in reel.shown.items():
                path = self._run.folder / (name := views.clip_path(reel.source, track))
                (times, outputs) = zip(*shown, strict=True)
                if self._run.store.is_blocked(name):
                    reel.error = f"another file is in the way of its clip: {name}"
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic(whole := self._run.store.scratch("clip.mp4")) as draft:
                    clips.write(draft, list(times), map(read, outputs), self._settings.size)
                whole.replace(path)
        # A video with faces needs no row of its own, unless it has an error to tell.
        own = [(stamp, Result(reel.source, error=reel.error))] * bool(
            reel.error or not reel.tracker.begun
        )
        self._run.put_rows(drafting.draft(self._run.store, own, False).rows, {reel.source: None})

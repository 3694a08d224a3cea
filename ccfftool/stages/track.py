"""Follows faces from frame to frame, by where they are and by their embeddings."""

import base64
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from ..media.frames import seconds_of
from ..ops.detections import iou
from ..results import Face, Result, Settings

# A face joins a track if it is near it and somewhat alike, or anywhere and much alike.
NEAR, SOMEWHAT_ALIKE, MUCH_ALIKE = 0.2, 0.25, 0.6
CUT = 0.15  # a frame that changes by this share of its contrast begins a new shot
NOWHERE = np.array([-2e6, -2e6, -1e6, -1e6])  # a track's box after a cut: no face is near it
GAP_SECONDS, GAP_FRAMES = 1.5, 2  # a track ends once it has been missing for longer than both
SHARP_HEIGHT = 100  # pixels: a taller face makes no better view


class Track(NamedTuple):
    number: int
    box: np.ndarray
    recent: np.ndarray  # its latest embeddings, averaged
    fused: np.ndarray  # all of them, weighted by their views' worth
    time: float
    missed: int
    best: Face | None
    length: int = 0  # its faces so far
    held: tuple[Face, ...] = ()  # those to be kept, while it is shorter than `min_track`
    wanted: int = 0  # how many of its faces the settings keep


class Tracker(NamedTuple):
    """It never changes, so the one that goes with some saved rows can be saved beside them."""

    tracks: tuple[Track, ...] = ()
    begun: int = 0  # tracks so far
    next_frame: int = 0
    glimpse: np.ndarray | None = None  # of the last frame
    seen: int = 0  # faces so far
    left_out: int = 0  # and how many of them were not kept

    def after(self, result: Result, settings: Settings) -> tuple["Tracker", Result]:
        """Take in a frame, or with no frame the video's end.

        Its faces come back numbered, as soon as their track is long enough. With `best_per_track`,
        the ended tracks' best faces do instead.
        """
        if result.frame is None:
            given, left_out = _closed(self.tracks, settings)
            tracker = self._replace(tracks=(), left_out=self.left_out + left_out)
            return tracker, replace(result, faces=tuple(given), left_out=left_out)
        now = seconds_of(result.frame, result.time)
        live = [
            t for t in self.tracks if t.missed <= GAP_FRAMES or abs(now - t.time) <= GAP_SECONDS
        ]
        ended = [t for t in self.tracks if all(t is not other for other in live)]
        given, left_out = _closed(ended, settings)
        if is_cut(self.glimpse, result.glimpse):
            live = [track._replace(box=NOWHERE) for track in live]
        matches, begun = _matches(live, result.faces), self.begun
        tracks = {track.number: track._replace(missed=track.missed + 1) for track in live}
        for n, face in enumerate(result.faces):
            if (track := matches.get(n)) is None:
                track = Track(begun, face.box, face.embedding, face.embedding * 0, now, 0, None)
                begun = begun + 1
            recent = _unit(track.recent + face.embedding)
            track = track._replace(
                box=face.box, recent=recent, time=now, missed=0, length=track.length + 1
            )
            if settings.keeps(face):
                track = _with(track, replace(face, track=track.number), settings)
            else:
                left_out += 1
            if track.length >= settings.min_track:
                given, track = [*given, *track.held], track._replace(held=())
            tracks[track.number] = track
        tracker = Tracker(
            tracks=tuple(tracks.values()),
            begun=begun,
            next_frame=result.frame + 1,
            glimpse=result.glimpse,
            seen=self.seen + len(result.faces),
            left_out=self.left_out + left_out,
        )
        return tracker, replace(result, faces=tuple(given), left_out=left_out)

    def stored(self) -> list[Any]:
        """As JSON's values."""
        tracks = [list(map(_stored, track)) for track in self.tracks]
        return [tracks, *map(_stored, self[1:])]

    @classmethod
    def restored(cls, stored: list[Any]) -> "Tracker":
        tracks = [Track(*map(_restored, track)) for track in stored[0]]
        # Format 1 has no length, and no track is ever empty.
        tracks = [track._replace(length=track.length or 1) for track in tracks]
        return cls(tuple(tracks), *map(_restored, stored[1:]))


def _with(track: Track, face: Face, settings: Settings) -> Track:
    """The track with one more face that is wanted."""
    fused = track.fused + worth(face) * face.embedding
    track = track._replace(fused=fused, wanted=track.wanted + 1)
    if not settings.best_per_track:
        return track._replace(held=(*track.held, face))
    if track.best is None or worth(face) > worth(track.best):
        # A copy, or it would keep its whole batch.
        return track._replace(best=replace(face, view=face.view.copy()))
    return track


def _closed(tracks: Sequence[Track], settings: Settings) -> tuple[list[Face], int]:
    """Ended tracks' best faces, and how many faces go with those that were too short."""
    long = [track for track in tracks if track.length >= settings.min_track]
    bests = [replace(track.best, embedding=_unit(track.fused)) for track in long if track.best]
    return bests, sum(track.wanted for track in tracks if track.length < settings.min_track)


def glimpse_of(pixels: np.ndarray) -> np.ndarray:
    """A frame as uint8 (16, 16, 3): each is the mean of 4 x 4 of its pixels."""
    rows, columns = ((np.arange(64) * 2 + 1) * side // 128 for side in pixels.shape[:2])
    return pixels[rows[:, None], columns].reshape(16, 4, 16, 4, 3).mean((1, 3)).astype(np.uint8)


def is_cut(before: np.ndarray | None, after: np.ndarray | None) -> bool:
    if before is None or after is None:
        return False
    contrast = abs(before - before.mean()).mean()
    return bool(abs(after.astype(float) - before).mean() > 1 + CUT * contrast)


def worth(face: Face) -> float:
    """How good its view is: sure, alike, large and little invented."""
    height = min(1.0, float(face.box[3] - face.box[1]) / SHARP_HEIGHT)
    return face.score * max(face.identity, 0.01) * height * (1.01 - face.invented) ** 2


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _matches(tracks: list[Track], faces: tuple[Face, ...]) -> dict[int, Track]:
    """Each face's track, taking the surest pairs first."""
    if not (tracks and faces):
        return {}
    near = iou(np.array([f.box for f in faces])[:, None], np.array([t.box for t in tracks]))
    alike = np.array([f.embedding for f in faces]) @ np.array([t.recent for t in tracks]).T
    allowed = np.argwhere(((near > NEAR) & (alike > SOMEWHAT_ALIKE)) | (alike > MUCH_ALIKE))
    matches: dict[int, Track] = {}
    taken = set()
    for face, track in allowed[np.argsort(-(near + alike)[*allowed.T], kind="stable")].tolist():
        if face not in matches and track not in taken:
            matches[face] = tracks[track]
            taken.add(track)
    return matches


def _stored(value: Any) -> Any:
    if isinstance(value, Face):
        return {field.name: _stored(getattr(value, field.name)) for field in fields(Face)}
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
    if isinstance(value, tuple):
        return {"faces": list(map(_stored, value))}
    return value


def _restored(value: Any) -> Any:
    if isinstance(value, dict) and "faces" in value:
        return tuple(map(_restored, value["faces"]))
    if isinstance(value, dict):
        return Face(**{name: _restored(each) for name, each in value.items()})
    if isinstance(value, list):
        return np.frombuffer(base64.b64decode(value[2]), value[0]).reshape(value[1])
    return value

"""Follows faces from frame to frame, by where they are and by their embeddings."""

import base64
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from ..ops.detections import iou
from ..results import Face, Result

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


class Tracker(NamedTuple):
    """It never changes, so the one that goes with some saved rows can be saved beside them."""

    tracks: tuple[Track, ...] = ()
    begun: int = 0  # tracks so far
    next_frame: int = 0
    glimpse: np.ndarray | None = None  # of the last frame

    def after(self, result: Result, best_only: bool) -> tuple["Tracker", Result]:
        """Take in a frame, or with no frame the video's end.

        Its faces come back numbered. With `best_only`, the ended tracks' best faces do instead.
        """
        if result.frame is None:
            return Tracker(), replace(result, faces=_bests(self.tracks))
        now = result.frame / 25 if result.time is None else result.time
        live = [
            t for t in self.tracks if t.missed <= GAP_FRAMES or abs(now - t.time) <= GAP_SECONDS
        ]
        ended = [t for t in self.tracks if all(t is not other for other in live)]
        if _is_cut(self.glimpse, result.glimpse):
            live = [track._replace(box=NOWHERE) for track in live]
        matches, begun, faces = _matches(live, result.faces), self.begun, []
        tracks = {track.number: track._replace(missed=track.missed + 1) for track in live}
        for n, face in enumerate(result.faces):
            if (track := matches.get(n)) is None:
                track = Track(begun, face.box, face.embedding, face.embedding * 0, now, 0, None)
                begun = begun + 1
            faces.append(face := replace(face, track=track.number))
            best = track.best
            if best_only and (best is None or worth(face) > worth(best)):
                best = replace(face, view=face.view.copy())  # or it would keep its whole batch
            recent = _unit(track.recent + face.embedding)
            fused = track.fused + worth(face) * face.embedding
            tracks[track.number] = Track(track.number, face.box, recent, fused, now, 0, best)
        given = _bests(ended) if best_only else tuple(faces)
        tracker = Tracker(tuple(tracks.values()), begun, result.frame + 1, result.glimpse)
        return tracker, replace(result, faces=given)

    def stored(self) -> list[Any]:
        """As JSON's values."""
        tracks = [list(map(_stored, track)) for track in self.tracks]
        return [tracks, *map(_stored, self[1:])]

    @classmethod
    def restored(cls, stored: list[Any]) -> "Tracker":
        tracks = tuple(Track(*map(_restored, track)) for track in stored[0])
        return cls(tracks, *map(_restored, stored[1:]))


def glimpse_of(pixels: np.ndarray) -> np.ndarray:
    """A frame as uint8 (16, 16, 3): each is the mean of 4 x 4 of its pixels."""
    rows, columns = ((np.arange(64) * 2 + 1) * side // 128 for side in pixels.shape[:2])
    return pixels[rows[:, None], columns].reshape(16, 4, 16, 4, 3).mean((1, 3)).astype(np.uint8)


def _is_cut(before: np.ndarray | None, after: np.ndarray | None) -> bool:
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


def _bests(tracks: tuple[Track, ...] | list[Track]) -> tuple[Face, ...]:
    return tuple(
        replace(track.best, embedding=_unit(track.fused)) for track in tracks if track.best
    )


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
    return value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return Face(**{name: _restored(each) for name, each in value.items()})
    if isinstance(value, list):
        return np.frombuffer(base64.b64decode(value[2]), value[0]).reshape(value[1])
    return value

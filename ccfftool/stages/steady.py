"""Steadies each face's alignment along a video, before the generator runs.

A face is aligned by the distance from its eyes to its mouth, which grows as the mouth opens. So
that distance is averaged over about a second each way, and the rest over a few frames. Only the
alignment is averaged, never the pixels. Each result depends on a fixed span of frames alone, so a
resumed job gives the same one.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..media.frames import Frame, seconds_of
from ..media.inputs import Item
from ..ops import geometry
from ..ops.detections import iou
from .track import is_cut

REACH, GAP = 30, 3  # sampled frames: each way from a face, and that it may go unseen
LEAD_IN = REACH + GAP + 1  # sampled frames that a resumed job must see before its first
SAME_PLACE = 0.4  # the overlap by which a face is followed
SCALE_SECONDS, PLACE_SECONDS = 1.2, 0.08  # the spreads of the two averages
# More than these is real movement. They are shares of the distance from the eyes to the mouth.
MOST_SCALE, MOST_SHIFT = 0.1, 0.04


@dataclass
class _Trail:
    """One face's latest sightings."""

    box: np.ndarray
    missed: int = 0
    # Each is the frame's count, its time, the eye-to-mouth distance, and the ten coordinates.
    sightings: deque[list[float]] = field(default_factory=lambda: deque(maxlen=2 * REACH + 1))


def steadied(items: Iterable[Item]) -> Iterator[Item]:
    """Scanned frames, each with its `steady` landmarks, and their videos' Ends. Lead-ins go."""
    waiting: deque[tuple[int, Item, list[_Trail]]] = deque()
    trails: list[_Trail] = []
    glimpse = None
    for count, item in enumerate(items):
        if not isinstance(frame := item.content, Frame):
            while waiting:
                yield _settled(*waiting.popleft())
            trails = []
            yield item
            continue
        assert frame.scan
        if is_cut(glimpse, glimpse := frame.scan.glimpse):
            trails = []
        own, trails = _follow(trails, frame.scan.faces.boxes)
        landmarks = frame.scan.faces.landmarks.astype(float)
        spans = np.linalg.norm(np.diff(geometry.midpoints(landmarks), axis=1)[:, 0], axis=1)
        for trail, span, points in zip(own, spans, landmarks, strict=True):
            trail.sightings.append(
                [count, seconds_of(frame.number, frame.time), span, *points.flat]
            )
        if not frame.lead_in:
            waiting.append((count, item, own))
        while waiting and (waiting[0][0] <= count - REACH or not waiting[0][2]):
            yield _settled(*waiting.popleft())


def _follow(trails: list[_Trail], boxes: np.ndarray) -> tuple[list[_Trail], list[_Trail]]:
    """Each box's trail, and all the trails that are still open."""
    own = [_Trail(box) for box in boxes]
    fresh = set(range(len(own)))
    for trail in trails:
        trail.missed += 1
    if trails and own:
        overlaps = iou(boxes[:, None], np.array([trail.box for trail in trails]))
        for n, best in enumerate(overlaps.argmax(1)):
            if overlaps[n, best] > SAME_PLACE and overlaps[:, best].argmax() == n:
                own[n] = trails[best]
                own[n].box, own[n].missed = boxes[n], 0
                fresh.remove(n)
    return own, [t for t in trails if t.missed <= GAP] + [own[n] for n in sorted(fresh)]


def _settled(count: int, item: Item, trails: list[_Trail]) -> Item:
    frame = item.content
    steady = np.reshape([_landmarks(count, trail) for trail in trails], (-1, 5, 2))
    return item._replace(content=frame._replace(scan=frame.scan._replace(steady=steady)))


def _landmarks(count: int, trail: _Trail) -> np.ndarray:
    seen = np.array([row for row in trail.sightings if abs(row[0] - count) <= REACH])
    counts, times, spans, points = np.split(seen, [1, 2, 3], 1)
    now = int(np.flatnonzero(counts == count)[0])

    def averaged(values: np.ndarray, seconds: float, most: float) -> np.ndarray:
        weights = np.exp(-0.5 * ((times - times[now]) / seconds) ** 2)
        change = (weights * values).sum(0) / weights.sum() - values[now]
        return values[now] + change.clip(-most * spans[now], most * spans[now])

    landmarks = averaged(points, PLACE_SECONDS, MOST_SHIFT).reshape(5, 2)
    eyes, mouth = geometry.midpoints(landmarks)
    span = averaged(spans, SCALE_SECONDS, MOST_SCALE)
    landmarks[3:] += (mouth - eyes) * (span / np.linalg.norm(mouth - eyes) - 1)
    return landmarks

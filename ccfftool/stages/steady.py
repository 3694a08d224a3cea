"""Steadies each face's alignment along a video, before the generator runs.

A face is aligned by the distance from its eyes to its mouth, which grows as the mouth opens. So
that distance is averaged over some seconds, and the rest over a few frames. Only the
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

BEHIND, AHEAD = 120, 50  # sampled frames that are averaged. Those ahead are held in memory
GAP = 3  # sampled frames that a face may go unseen
LEAD_IN = BEHIND + GAP + 1  # sampled frames that a resumed job must see before its first
SAME_PLACE = 0.4  # the overlap by which a face is followed
SCALE_SECONDS, ZOOM_SECONDS, PLACE_SECONDS = 8, 0.3, 0.08  # the spreads of the averages
LEAST_ZOOM = 0.05  # a smaller one is the detector's noise
# More than these is real movement. They are shares of the distance from the eyes to the mouth.
MOST_SCALE, MOST_SHIFT = 0.1, 0.04


@dataclass
class _Trail:
    """One face's latest sightings."""

    box: np.ndarray
    missed: int = 0
    # Each is the frame's count, its time, the face's two `_log_sizes`, and the ten coordinates.
    sightings: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=BEHIND + 1 + AHEAD))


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
        when = count, seconds_of(frame.number, frame.time)
        for trail, sizes, points in zip(own, _log_sizes(landmarks), landmarks, strict=True):
            trail.sightings.append(np.concatenate([when, sizes, points.ravel()]))
        if not frame.lead_in:
            waiting.append((count, item, own))
        while waiting and (waiting[0][0] <= count - AHEAD or not waiting[0][2]):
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


def _log_sizes(landmarks: np.ndarray) -> np.ndarray:
    """(N, 2): of the distances from the eyes to the mouth, and between the eyes."""
    pairs = np.stack([geometry.midpoints(landmarks), landmarks[:, :2]], 1)
    return np.log(np.linalg.norm(pairs[:, :, 0] - pairs[:, :, 1], axis=2).clip(1e-3))


def _landmarks(count: int, trail: _Trail) -> np.ndarray:
    seen = np.array(trail.sightings)
    seen = seen[(seen[:, 0] >= count - BEHIND) & (seen[:, 0] <= count + AHEAD)]
    counts, times, sizes, points = seen[:, 0], seen[:, 1], seen[:, 2:4], seen[:, 4:]
    now = int(counts.searchsorted(count))

    def averaged(values: np.ndarray, seconds: float) -> np.ndarray:
        weights = np.exp(-0.5 * ((times - times[now]) / seconds) ** 2)
        return weights @ values / weights.sum()

    # Speech changes only the first size, and turning only the second. What both share is a zoom.
    changes = averaged(sizes, ZOOM_SECONDS) - sizes
    zooms = np.clip(0, changes.min(1), changes.max(1))
    zooms[abs(zooms) < LEAST_ZOOM] = 0
    own = np.exp(sizes[now, 0])
    span = np.exp(averaged(sizes[:, 0] + zooms, SCALE_SECONDS))
    span = span.clip(own * (1 - MOST_SCALE), own * (1 + MOST_SCALE))

    shift = (averaged(points, PLACE_SECONDS) - points[now]).clip(
        -MOST_SHIFT * own, MOST_SHIFT * own
    )
    landmarks = (points[now] + shift).reshape(5, 2)
    eyes, mouth = geometry.midpoints(landmarks)
    landmarks[3:] += (mouth - eyes) * (span / np.linalg.norm(mouth - eyes) - 1)
    return landmarks

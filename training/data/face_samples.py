"""The embedder's training faces: each as its teacher sees it, and as the student does.

There are too few real people to cover the space of faces, so some samples join parts of two faces
of like pose. Some of the student's are spoiled, so that it learns to see through poor pictures,
and to say when it cannot. The student's crop is placed a little apart from the teacher's, so that
it learns to ignore a detector's error.
"""

from collections import defaultdict
from functools import cache

import cv2
import numpy as np

from ccfftool.errors import CcffError
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections
from ccfftool.ops.geometry import VIEW

from ..networks.embedder import TEACHER_CROP
from . import augment
from .augment import Rng, log_uniform, pick
from .corpus import SCENES
from .dataset import SURE, Photo, TrainingSet

BLENDED, SOFTENED, SPOILED = 0.45, 0.1, 0.08  # shares of the samples
# How often a face is drawn, by its band of yaw. Profiles are rare in the photos and are the
# slowest to be learnt, so they get half of the samples.
DRAWS = (1, 1, 1, 2, 4, 6, 8, 8, 8)
MOST_PHOTOS = 30  # of one person. Past this many, each is drawn only once
_SIZE = TEACHER_CROP.size


class FaceSamples:
    def __init__(self, data: TrainingSet) -> None:
        self.photos = [
            p
            for p in data.photos
            if len(p.faces) and p.faces.scores[0] >= SURE and p.faces[0].sizes.max() > 50
        ]
        if not self.photos:
            raise CcffError("the training set has no face that is over 50 px tall")
        self._scenes = [p for p in data.photos if p.collection in SCENES] or self.photos
        landmarks = Detections.joined(photo.faces[0] for photo in self.photos).landmarks
        turns = geometry.nose_offset(landmarks)
        # Every face is cut looking right, so that any two of one band can be joined.
        self._affines = TEACHER_CROP.affines(landmarks, turns < 0)
        self._bands = np.minimum(abs(turns) // 0.075, len(DRAWS) - 1).astype(int)

        self._alike: dict[int, list[int]] = defaultdict(list)
        counts: dict[str, int] = defaultdict(int)
        self._drawn: list[int] = []
        for number, (photo, band) in enumerate(zip(self.photos, self._bands, strict=True)):
            counts[photo.person] += 1
            common = photo.person and counts[photo.person] > MOST_PHOTOS
            self._drawn += [number] * (1 if common else DRAWS[band])
            self._alike[band].append(number)

    def row(self, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
        """The teacher's crop and the student's, both uint8 (128, 128, 3)."""
        number, shared = pick(rng, self._drawn), _jitter(rng) @ _widening(rng)
        jitters = shared, shared @ _jitter(rng)
        crops = self._cut(number, jitters)
        if rng.random() < BLENDED:
            others = self._cut(pick(rng, self._alike[self._bands[number]]), jitters)
            tint, region = (
                np.diag(_skin(crops[0]) / _skin(others[0])),
                _region(int(rng.integers(9))),
            )
            crops = [
                augment.blend(cv2.transform(other, tint), crop, region)
                for crop, other in zip(crops, others, strict=True)
            ]
        if rng.random() < 0.5:
            crops = [cv2.flip(crop, 1) for crop in crops]
        colours, kind = augment.colours(rng, 0.5), rng.random()
        clean, shown = (augment.recolour(crop, colours) for crop in crops)
        if kind < SPOILED:
            return clean, self.spoiled(rng, shown)
        return clean, augment.degrade(rng, shown, 2.5) if kind < SPOILED + SOFTENED else shown

    def spoiled(self, rng: Rng, face: np.ndarray) -> np.ndarray:
        """Small, out of focus, shaken, dark or covered: from a little, to past recognition."""
        match rng.integers(7):
            case 0:
                return augment.degrade(rng, face, 10, least=2.5)
            case 1:
                face = cv2.GaussianBlur(face, (0, 0), log_uniform(rng, 1.5, 9))
            case 2:
                face = augment.smear(rng, face, 32)
            case 3 | 4:
                face = augment.darken(rng, face, 0.015)
            case _:
                at = rng.uniform((30, 45), (98, 115))
                face = augment.occlude(rng, face, at, rng.uniform(25, 85), self._scenes)
        return augment.degrade(rng, face, 2)

    def _cut(self, number: int, jitters: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        pixels = self.photos[number].pixels
        return [augment.cut(pixels, self._affines[number] @ jitter, _SIZE) for jitter in jitters]


def as_in_inference(photo: Photo, crop: geometry.Template) -> np.ndarray:
    return augment.cut(photo.pixels, crop.affines(photo.faces[0].landmarks), crop.size)


def _jitter(rng: Rng) -> np.ndarray:
    """A 3x3 map for a detector's error."""
    centre = np.array([64.0, 80.0])
    zoom, angle = rng.normal(0, 0.02, 2)
    moved = augment.placed(centre + rng.normal(0, 1, 2), centre, np.exp(zoom), angle, False)
    return np.vstack([moved, [0, 0, 1]])


def _widening(rng: Rng) -> np.ndarray:
    """Wider and narrower faces are other people too."""
    width = np.exp(rng.normal(0, 0.035))
    return np.array([[width, 0, 64 * (1 - width)], [0, 1, 0], [0, 0, 1]])


def _skin(face: np.ndarray) -> np.ndarray:
    return np.add(cv2.mean(face[54:112, 38:68])[:3], 8)


@cache
def _region(kind: int) -> np.ndarray:
    """A soft mask of the part that another face supplies. Its figures are in a view's pixels."""
    centres = np.stack(np.meshgrid(*(np.arange(side) + 0.5 for side in _SIZE)), -1)
    x, y = np.moveaxis(geometry.apply(TEACHER_CROP.within(VIEW), centres), -1, 0)
    inside = [
        *(y - line for line in (63, 65, 66, 82)),  # below the eyes, or below the nose
        48 - y,  # the brows and hair
        15 - np.hypot(x - 66, (y - 70) * 0.9),  # the nose
        13 - np.hypot((x - 64) * 0.38, y - 50),  # the eyes and brows
        np.hypot((x - 64) * 0.9, (y - 70) * 0.8) - 27,  # the outline
        np.full_like(x, -0.8),  # a morph of the whole face
    ][kind]
    return np.clip(inside / 8 + 0.5, 0, 1).astype(np.float32)

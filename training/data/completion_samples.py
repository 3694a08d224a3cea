"""The samples that the generator's completion learns from.

A row holds a real turned face, whose true view is unknown, and a real frontal one. The recipe hides
the same parts of the frontal face as the turned one lacks.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ccfftool.face3d.head import PIVOT
from ccfftool.face3d.render import Subject
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections
from ccfftool.ops.geometry import VIEW

from ..networks.canvas import CANVAS, LEFT, TOP
from . import augment, turned
from .augment import Rng, pick
from .batches import Samples
from .corpus import SCENES
from .dataset import SURE, Photo, TrainingSet
from .mattes import Mattes

# The shares of the turned faces, by how far the nose lies from the eye-to-mouth axis.
NOSE_BANDS, BAND_SHARES = (0.1, 0.18, 0.27, 0.38), (0.12, 0.16, 0.2, 0.22, 0.3)
TIGHT = ("celeba256", "fairface", "cfp-frontal")  # most of the faces, but they show little hair
TIGHT_SHARE, TIGHT_FRONTAL_SHARE = 0.35, 0.15
_UPPER_LIP, _LOWER_LIP = 13, 14  # vertices


class CompletionSamples:
    def __init__(self, data: TrainingSet, matte_teacher: Path | None) -> None:
        self.head = data.head
        photos = [p for p in data.photos if p.collection not in SCENES and _is_clear(p)]
        self.mattes = Mattes(matte_teacher, photos)
        noses = geometry.nose_offset(Detections.joined(p.faces[0] for p in photos).landmarks)
        bands = np.digitize(abs(noses), NOSE_BANDS)
        self.bands = [
            _by_tightness(
                [p for p, own in zip(photos, bands, strict=True) if own == band] or photos
            )
            for band in range(len(BAND_SHARES))
        ]
        frontals = [p for p in photos if turned.is_frontal(p)]
        self.frontals = _by_tightness([p for p in frontals if p.collection != "celeba256"])
        self.of_person = defaultdict(list)
        for photo in frontals:
            self.of_person[photo.person].append(photo)

    def row(self, rng: Rng) -> Samples:
        """The turned face's crop, masks and likeness, then the frontal face's crop and masks.

        Masks are uint8 (192, 192, 2): where the photo reaches, and where the person is.
        """
        loose, tight = self.bands[rng.choice(len(self.bands), p=BAND_SHARES)]
        photo = pick(rng, tight if rng.random() < TIGHT_SHARE else loose)
        return *self._turned(rng, photo), *self._frontal(rng, _smile(photo))

    def _turned(self, rng: Rng, photo: Photo) -> Samples:
        pixels, landmarks = photo.pixels, photo.faces[0].landmarks
        mirror = bool(geometry.looks_left(landmarks))
        affine = turned.jittered(rng, CANVAS.affines(landmarks, mirror))
        crop = augment.cut(pixels, affine, CANVAS.size)
        inside = augment.inside(photo.size, affine, CANVAS.size) * 255
        if photo.collection not in TIGHT and rng.random() < 0.15:
            inside *= turned.tight(rng)
        matte = self.mattes(photo, pixels)
        person = (
            inside
            if matte is None
            else augment.cut(np.dstack([matte] * 3), affine, CANVAS.size)[..., 0]
        )
        likeness = crop[TOP:, LEFT:][: VIEW.size[1], : VIEW.size[0]]
        if photo.person and (others := self.of_person.get(photo.person)) and rng.random() < 0.5:
            other = pick(rng, others)
            likeness = augment.cut(other.pixels, VIEW.affines(other.faces[0].landmarks), VIEW.size)
        masks = np.dstack([inside, person]).astype(np.uint8)
        return _varied(rng, crop), masks, np.array(matte is not None), likeness

    def _frontal(self, rng: Rng, smile: float) -> Samples:
        """One with a like expression. Frontal photos smile most, and the critic would notice."""
        pool = self.frontals[int(rng.random() < TIGHT_FRONTAL_SHARE)]
        for _ in range(20):
            photo = min((pick(rng, pool) for _ in range(3)), key=lambda p: abs(_smile(p) - smile))
            if (matte := self.mattes(photo, pixels := photo.pixels)) is not None:
                break
        else:
            matte = np.full(pixels.shape[:2], 255, np.uint8)
        assert photo.mesh
        subject = Subject.of(self.head, np.dstack([pixels, matte]), photo.mesh, rng.random() < 0.5)
        # The flow keeps a crop's height and scale, which a detector gets a little wrong.
        vertices = (subject.turned(np.zeros(3)) - PIVOT) * np.exp(rng.normal(0, 0.025)) + PIVOT
        shift = np.array([LEFT, TOP + rng.normal(0, 0.8), 0])
        drawn, inside = subject.render(vertices + shift, CANVAS.size)
        masks = np.dstack([inside * np.uint8(255), drawn[..., 3]])
        return _varied(rng, np.ascontiguousarray(drawn[..., :3])), masks


def _is_clear(photo: Photo) -> bool:
    faces = photo.faces
    return bool(len(faces) and faces.scores[0] >= SURE and faces[0].sizes.max() > 70)


def _by_tightness(photos: Sequence[Photo]) -> tuple[Sequence[Photo], Sequence[Photo]]:
    loose = [p for p in photos if p.collection not in TIGHT]
    # Pointing'04 has thousands of photos of only 12 people.
    loose = [p for n, p in enumerate(loose) if not (p.collection.startswith("pointing") and n % 4)]
    return loose or photos, [p for p in photos if p.collection in TIGHT] or photos


def _smile(photo: Photo) -> float:
    """How far the lips are parted. Most profiles have no mesh, and shut lips."""
    if not photo.mesh:
        return 1
    return float(photo.mesh.shape[_LOWER_LIP, 1] - photo.mesh.shape[_UPPER_LIP, 1])


def _varied(rng: Rng, crop: np.ndarray) -> np.ndarray:
    if rng.random() < 0.1:
        crop = augment.degrade(rng, crop, 3)
    return augment.recolour(crop, augment.colours(rng, 0.7))

"""The samples that the generator's refiner learns from.

There are three kinds: profiled frontals, whose true view is known to the pixel; studio pairs,
whose true view is known roughly; and real turned faces, with no true view.
"""

from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np

from ccfftool.ops import geometry
from ccfftool.ops.geometry import VIEW

from ..networks.flow import FLOW_SIDE, GENERATOR_CROP, VIEW_LEFT
from . import augment, turned
from .augment import Rng, pick
from .batches import Samples, stacked
from .dataset import Photo, TrainingSet

_UPPER_LIP, _LOWER_LIP = 13, 14  # vertices
_LONDON_TURNED = ("london-3quarter", "london-profile")
_NO_FLOW = np.zeros((2, FLOW_SIDE, FLOW_SIDE), np.float32)


class Sample(NamedTuple):
    crop: np.ndarray
    target: np.ndarray  # the true view, or else some picture of the same person, framed as a view
    known: np.ndarray  # where `target` is the true view
    smile: float  # how far the lips are parted
    flow: np.ndarray = _NO_FLOW  # the true flow
    exact: bool = False  # whether there is one


class RefinerSamples:
    def __init__(self, data: TrainingSet) -> None:
        self.faces = faces = turned.TurnedFaces(data)
        fronts = {p.sitting: p for p in data.photos if p.collection.endswith("-front") and p.mesh}
        pairs = [
            (p, fronts[p.sitting]) for p in data.photos if p.sitting in fronts and len(p.faces)
        ]
        london = [pair for pair in pairs if pair[0].collection in _LONDON_TURNED]
        self.pairs = pairs + london * 14  # Pointing'04 has most of the photos, but only 12 people
        # Tight crops have smeared borders, which the critic must not take for real.
        self.whole = [p for p in faces.frontals if _holds_view(p)]
        self.whole += [p for p in self.whole if p.collection == "lfw"]  # the least made-up faces
        self.level = [p for p in self.whole if p.mesh and abs(p.mesh.pose[:2]).max() < 8]
        self.level = self.level or self.whole
        self.of_person = defaultdict(list)
        for photo in faces.frontals:
            self.of_person[photo.person].append(photo)

    def row(self, rng: Rng) -> Samples:
        """Two paired samples and two unpaired, then three frontal photos."""
        second = self._studio if rng.random() < 0.75 else self._profiled
        makers = self._profiled, second, self._wild, self._wild
        samples = [_varied(rng, make(rng)) for make in makers]
        crops, targets, known, smiles, flows, exact = stacked(samples)
        frontals = np.stack([self._frontal(rng, smile) for smile in smiles[1:]])
        return crops, targets, known, flows, exact, frontals

    def _profiled(self, rng: Rng) -> Sample:
        sample = self.faces.profiled(rng, photo := pick(rng, self.whole), new_backdrop=False)
        return Sample(
            sample.crop,
            *sample.subject.render(turned.frontal_mesh(sample), VIEW.size),
            _smile(photo),
            turned.true_flow(sample)[:2],
            True,
        )

    def _studio(self, rng: Rng) -> Sample:
        photo, front = pick(rng, self.pairs)
        landmarks = photo.faces[0].landmarks
        mirror = bool(geometry.looks_left(landmarks))
        affine = turned.jittered(rng, GENERATOR_CROP.affines(landmarks, mirror))
        crop = augment.cut(photo.pixels, affine, GENERATOR_CROP.size)
        view, known = self.faces.subject(front, mirror).frontal()
        if photo.collection.startswith("london") and rng.random() < 0.85:
            # Or the refiner would learn to draw a head only against the studio's wall.
            scene = augment.backdrop(rng, self.faces.scenes, GENERATOR_CROP.size)
            plain = np.full_like(scene, cv2.mean(scene)[:3])
            crop = augment.blend(pick(rng, (scene, plain)), crop, _wall(crop))
            view = augment.blend(plain[:, : len(view)], view, _wall(view))
            light = rng.uniform(0.6, 1.15) + rng.normal(0, 0.15) * np.linspace(-1, 1, len(view))
            crop, view = ((p * light[:, None, None]).clip(0, 255).astype("B") for p in (crop, view))
        if rng.random() < 0.35:
            crop = turned.tight(rng, crop)
        return Sample(crop, view, known, _smile(front))

    def _wild(self, rng: Rng) -> Sample:
        faces, kind = self.faces, rng.random()
        # Faces in the first two bands skip the refiner.
        photo = pick(
            rng, faces.profiles if kind < 0.35 else pick(rng, faces.bands[2:] or faces.bands)
        )
        if 0.35 <= kind < 0.5:  # there are few real faces between 45 degrees and profile
            crop = faces.profiled(rng, photo := pick(rng, faces.bands[-1]), new_backdrop=False).crop
        else:
            crop = faces.real(rng, photo, new_backdrop=kind < 0.1).crop
        target = crop[:, VIEW_LEFT : VIEW_LEFT + VIEW.size[0]]
        if kind < 0.35 and (others := self.of_person.get(photo.person)) and rng.random() < 0.5:
            target = _view(pick(rng, others), False)
        return Sample(crop, target, np.zeros(VIEW.size, bool), _smile(photo))

    def _frontal(self, rng: Rng, smile: float) -> np.ndarray:
        """One with a like expression. Frontal photos smile most, and the critic would notice."""
        photo = min((pick(rng, self.level) for _ in range(6)), key=lambda p: abs(_smile(p) - smile))
        view = _view(photo, rng.random() < 0.5)
        return augment.recolour(view, augment.colours(rng, 0.7))


def _smile(photo: Photo) -> float:
    assert photo.mesh
    return float(photo.mesh.shape[_LOWER_LIP, 1] - photo.mesh.shape[_UPPER_LIP, 1])


def _wall(picture: np.ndarray) -> np.ndarray:
    """A soft mask of the plain background: what is pale and grey, and reaches either side."""
    grey = (np.ptp(picture, axis=2) < 16) & (picture[..., 1] > 165)
    regions = cv2.connectedComponents(grey.astype(np.uint8))[1]
    wall = grey & np.isin(regions, regions[:, [0, -1]])
    return cv2.blur(cv2.dilate(wall.astype(np.float32), np.ones((3, 3))), (3, 3))


def _view(photo: Photo, mirror: bool) -> np.ndarray:
    return augment.cut(photo.pixels, VIEW.affines(photo.faces[0].landmarks, mirror), VIEW.size)


def _varied(rng: Rng, sample: Sample) -> Sample:
    change = augment.colours(rng, 0.7)
    crop = turned.tight(rng, sample.crop) if rng.random() < 0.12 else sample.crop
    if rng.random() < 0.2:
        crop = augment.degrade(rng, crop, 1.4)
    return sample._replace(
        crop=augment.recolour(crop, change), target=augment.recolour(sample.target, change)
    )


def _holds_view(photo: Photo) -> bool:
    corners = np.array([[8, 6], [120, 6], [8, 122], [120, 122]])
    spots = geometry.apply(VIEW.affines(photo.faces[0].landmarks), corners)
    return bool((spots >= 0).all() and (spots <= photo.size).all())

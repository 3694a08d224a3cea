"""The embedder learns a teacher's embeddings, mostly of made-up people.

There are too few real people to cover the space of faces, so most samples join parts of two or
three faces of like pose. Profiled frontals add profiles, labelled with the frontal's embedding.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from ccfftool import geometry
from ccfftool.detection import landmarks_of, sizes_of
from ccfftool.errors import CcffError
from ccfftool.geometry import VIEW, Template
from ccfftool.head import landmarks_on
from ccfftool.profiler import Subject

from .. import augment, batches, networks
from ..augment import Rng, pick
from ..batches import Batch, Samples, stacked
from ..dataset import SURE, Photo, TrainingSet
from ..export import export, placement
from ..layers import Reframe
from ..networks import EMBEDDER_CROP
from ..recipe import Recipe, Settings, Update
from ..recognisers import Teacher
from ..whitening import whitened

KEPT = Template((80, 80), ((40.0, 36.0), (40.0, 58.0)))  # the student's crop, with room to jitter
_KEPT_MAP = KEPT.within(VIEW)


class EmbedderRecipe(Recipe):
    steps, batch, outputs = 5_200, 128, ("embedding",)
    uses, window = 6, 96  # to spread the teacher's cost
    network: networks.Embedder

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        if settings.teacher is None:
            raise CcffError("the embedder needs --teacher: the file reid-retail-0095.onnx")
        self.rates = {"network": 3e-3}
        self.card = {"role": "embedder", "input": placement(EMBEDDER_CROP) | {"face_right": True}}
        self.network, self.head = networks.Embedder(), data.head
        self.teacher, self.reframe = Teacher(settings.teacher), Reframe(KEPT, EMBEDDER_CROP)
        self.photos = [
            p
            for p in data.photos
            if len(p.faces) and p.faces[0, 4] >= SURE and sizes_of(p.faces[0]).max() > 50
        ]
        self.alike = defaultdict(list)
        for number, photo in enumerate(self.photos):
            self.alike[_band(photo)].append(number)
        self.drawn = [*range(len(self.photos)), *self.alike[-1] * 3, *self.alike[4], *self.alike[5]]
        self.view = cache(
            lambda n: augment.cut(self.photos[n].pixels, _view_map(self.photos[n]), VIEW.size)
        )

    def samples(self, rng: Rng, rows: int) -> Samples:
        return stacked(self._sample(rng) for _ in range(rows))

    def labelled(self, batch: Batch) -> Batch:
        shown, kept, flips = batch
        with torch.autocast("cuda", torch.float16, shown.is_cuda):
            return kept, flips, self.teacher(batches.pictures(shown))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        kept, flips, labels = batch
        crops = batches.relit(self.reframe(batches.pictures(kept), jitter=0.015))
        flipped = torch.rand_like(flips) < flips
        self.inputs = torch.where(flipped.view(-1, 1, 1, 1), crops.flip(3), crops)
        cosine = F.cosine_similarity(self.network(self.inputs).float(), labels)
        yield "network", {"distance": 1 - cosine.mean()}

    def sheet(self) -> np.ndarray:
        return batches.sheet(self.inputs[:128], across=16)

    def export(self, run: Path) -> None:
        named = [photo for photo in self.photos if photo.person]
        crops = np.array([_as_in_inference(photo) for photo in named])
        network = whitened(self.network, crops, [photo.person for photo in named])
        export(network, self.outputs, self.card, run)

    def _sample(self, rng: Rng) -> Samples:
        """A view for the teacher, the student's picture of that person, and its flip's chance."""
        number = pick(rng, self.drawn)
        photo, view = self.photos[number], self.view(number)
        if rng.random() < 0.82:
            for _ in range(1 + (rng.random() < 0.5)):
                other = self.view(pick(rng, self.alike[_band(photo)]))
                tint = np.diag(_skin(view) / _skin(other))
                view = cv2.blendLinear(
                    cv2.transform(other, tint), view, *_region(int(rng.integers(9)))
                )
        # Wider and narrower faces are other people too.
        wide = np.exp(rng.normal(0, 0.045))
        widen = np.array([[wide, 0, 64 * (1 - wide)], [0, 1, 0]])
        view = cv2.warpAffine(view, widen, VIEW.size, borderMode=cv2.BORDER_REPLICATE)
        # Inference mirrors a face to look right, but which way a frontal one looks is chance.
        flips = 0.5 if _band(photo) == 0 else 0.05
        if photo.mesh and abs(photo.mesh.pose[0]) < 40 and rng.random() < 0.25:
            mesh = self.head.flipped(photo.mesh, 0) if photo.mesh.pose[0] < 0 else photo.mesh
            points = geometry.apply(
                geometry.invert(VIEW.maps(landmarks_on(mesh.points))), mesh.points
            )
            mesh = mesh._replace(points=geometry.apply(widen, points), pose=mesh.pose * [1, 1, 0])
            subject = Subject.of(self.head, view, mesh, False)
            pose = np.array([rng.uniform(40, 88), rng.normal(0, 9), 0])
            kept, flips = subject.render(subject.framed(pose, KEPT), KEPT.size)[0], 0.05
        else:
            kept = augment.cut(view, _KEPT_MAP, KEPT.size)
        if rng.random() < 0.08:
            kept = augment.degrade(rng, kept, 2.2)
        return view, augment.recolour(kept, augment.colours(rng, 0.5)), np.array(flips)


def _band(photo: Photo) -> int:
    """Faces in one band are turned about equally far."""
    if photo.mesh is None or photo.collection.endswith("profile"):
        return -1 if photo.collection.endswith("profile") else -2
    return min(int(abs(photo.mesh.pose[0]) // 8), 5)


def _view_map(photo: Photo) -> np.ndarray:
    landmarks = landmarks_of(photo.faces[0])
    left = photo.mesh.pose[0] < 0 if photo.mesh else geometry.looks_left(landmarks)
    return VIEW.maps(landmarks, left)


def _as_in_inference(photo: Photo) -> np.ndarray:
    landmarks = landmarks_of(photo.faces[0])
    crop_map = EMBEDDER_CROP.maps(landmarks, geometry.looks_left(landmarks))
    return augment.cut(photo.pixels, crop_map, EMBEDDER_CROP.size)


def _skin(view: np.ndarray) -> np.ndarray:
    return np.add(cv2.mean(view[50:96, 44:68])[:3], 8)


@cache
def _region(kind: int) -> tuple[np.ndarray, np.ndarray]:
    """A soft mask of the part that another face supplies, and the rest."""
    y, x = np.mgrid[:128, :128].astype(np.float32) + 0.5
    inside = [
        *(y - line for line in (63, 66, 82)),  # below the eyes, or below the nose
        48 - y,  # the brows and hair
        15 - np.hypot(x - 66, (y - 70) * 0.9),  # the nose
        13 - np.hypot((x - 64) * 0.38, y - 50),  # the eyes and brows
        np.hypot((x - 64) * 0.9, (y - 70) * 0.8) - 27,  # the outline
        *(np.full_like(x, share) for share in (-0.8, 0.4)),  # a morph of the whole face
    ][kind]
    mask = np.clip(inside / 8 + 0.5, 0, 1)
    return mask, 1 - mask

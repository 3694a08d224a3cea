"""The embedder learns a teacher's embeddings, mostly of made-up people.

There are too few real people to cover the space of faces, so most samples join parts of two or
three faces of like pose. Profiled frontals add profiles, labelled with the frontal's embedding.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from ccfftool import geometry, kernels
from ccfftool.backends.cpu import CpuBackend
from ccfftool.detection import landmarks_of, sizes_of
from ccfftool.errors import CcffError
from ccfftool.geometry import VIEW, VIEW_LANDMARKS, Template

from .. import augment, networks, profiler
from ..augment import Rng, pick
from ..dataset import SURE, Photo, TrainingSet
from ..export import placement
from ..networks import EMBEDDER_CROP
from ..trainer import Losses, Recipe, Settings

TEACHER_CROP = Template((128, 128), ((64.0, 59.1), (64.0, 105.6)))  # reid-retail-0095's
KEPT = Template((80, 80), ((40.0, 35.0), (40.0, 59.0)))  # the student's crop, with room to jitter
USES = 6  # times that a sample is seen on average, to spread the teacher's cost
_Y, _X = np.mgrid[:128, :128].astype(np.float32) + 0.5


class EmbedderRecipe(Recipe):
    steps, batch = 5_200, 128
    rates: ClassVar = {"network": 3e-3}
    outputs: ClassVar = ["embedding"]
    card: ClassVar[dict[str, Any]] = {"role": "embedder", "input": placement(EMBEDDER_CROP)}

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        if settings.teacher is None:
            raise CcffError("the embedder needs --teacher: the file reid-retail-0095.onnx")
        self.network, self.head, self.seed = networks.Embedder(), data.head, settings.seed
        self.teacher = CpuBackend(1).load(settings.teacher)
        self.faces = [
            p
            for p in data.photos
            if len(p.faces) and p.faces[0, 4] >= SURE and sizes_of(p.faces[0]).max() > 50
        ]
        self.alike = defaultdict(list)
        for photo in self.faces:
            self.alike[_band(photo)].append(photo)
        self.faces += [p for p in self.faces if p.collection == "cfp-profile"] * 3
        # A sample is a pure function of its number, so this is only a cache.
        self.samples: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def updates(self, rng: Rng, step: int) -> Iterator[tuple[str, Losses]]:
        # The pool grows as training goes, and the oldest samples retire.
        newest = self.batch * (step // USES + 16)
        numbers = (newest * (1 - 0.7 * rng.random(self.batch))).astype(int)
        self._make(sorted(set(numbers.tolist()) - self.samples.keys()))
        pictures, labels = zip(*(self.samples[n] for n in numbers), strict=True)

        jitter = rng.normal(0, 0.6, (self.batch, 2, 2)) + rng.normal(0, 0.8, (self.batch, 1, 2))
        maps = geometry.similarity(np.array(EMBEDDER_CROP.points), KEPT.points + jitter)
        maps[::2] = maps[::2] @ [[-1, 0, EMBEDDER_CROP.size[0]], [0, 1, 0], [0, 0, 1]]
        crops = [
            augment.degrade(rng, crop, 2.2) if rng.random() < 0.12 else crop
            for crop in kernels.align(pictures, maps, EMBEDDER_CROP.size)
        ]
        self.inputs = augment.to_batch(
            [augment.recolour(c, augment.colours(rng, 0.6)) for c in crops]
        )
        target = torch.from_numpy(np.stack(labels))
        cosine = F.cosine_similarity(self.network(self.inputs).float(), target)
        yield "network", {"distance": 1 - cosine.mean()}

    def sheet(self) -> np.ndarray:
        return augment.to_sheet(self.inputs, across=16)

    def _make(self, numbers: list[int]) -> None:
        for number in numbers:
            shown, picture = self._sample(np.random.default_rng([self.seed, number, 1]))
            crop_map = TEACHER_CROP.maps(VIEW_LANDMARKS)[None]
            (label,) = self.teacher(
                kernels.align([shown], crop_map, TEACHER_CROP.size, kernels.RAW)
            ).values()
            self.samples[number] = picture, label[0]

    def _sample(self, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
        """A view for the teacher, and the student's picture of the same person."""
        photo = pick(rng, self.faces)
        view = _view(photo)
        if rng.random() < 0.85:
            for _ in range(1 + (rng.random() < 0.4)):
                other = _view(pick(rng, self.alike[_band(photo)]))
                centre = np.s_[50:96:2, 44:68:2]
                tint = (view[centre].mean((0, 1)) + 8) / (other[centre].mean((0, 1)) + 8)
                view = augment.blend(cv2.transform(other, np.diag(tint)), view, _region(rng))
            # Wider and narrower faces are other people too.
            wide = np.exp(rng.normal(0, 0.045))
            view = augment.cut(view, np.array([[wide, 0, 64 * (1 - wide)], [0, 1, 0]]), VIEW.size)
        if photo.mesh and abs(photo.mesh.pose[0]) < 25 and rng.random() < 0.25:
            into_view = geometry.invert(_view_map(photo))
            mirror = bool(photo.mesh.pose[0] < 0)
            points = geometry.apply(into_view, photo.mesh.points)[
                self.head.twin if mirror else slice(None)
            ]
            mesh = photo.mesh._replace(
                points=points, pose=photo.mesh.pose * [-1 if mirror else 1, 1, 0]
            )
            subject = profiler.Subject.of(self.head, view, mesh, False)
            vertices = subject.turned(np.array([rng.uniform(35, 88), rng.normal(0, 8), 0]))
            vertices = profiler.into_crop(vertices, KEPT.maps(profiler.landmarks(vertices)))
            return view, subject.render(vertices, KEPT.size)[0]
        return view, augment.cut(view, KEPT.maps(VIEW_LANDMARKS), KEPT.size)


def _band(photo: Photo) -> int:
    """Faces in one band are turned about equally far."""
    if photo.mesh is None or photo.collection.endswith("profile"):
        return -1 if photo.collection.endswith("profile") else -2
    return min(int(abs(photo.mesh.pose[0]) // 8), 5)


def _view_map(photo: Photo) -> np.ndarray:
    landmarks = landmarks_of(photo.faces[0])
    left = photo.mesh.pose[0] < 0 if photo.mesh else geometry.looks_left(landmarks)
    return VIEW.maps(landmarks, left)


def _view(photo: Photo) -> np.ndarray:
    return augment.cut(photo.pixels, _view_map(photo), VIEW.size)


def _region(rng: Rng) -> np.ndarray:
    """A soft mask of the part that another face supplies."""
    match rng.integers(5):
        case 0 | 1:  # below the eyes, or below the nose
            inside = _Y - pick(rng, (63, 66, 82))
        case 2:  # the nose
            inside = 15 - np.hypot(_X - 66, (_Y - 70) * 0.9)
        case 3:  # the eyes and brows
            inside = 13 - np.hypot((_X - 64) * 0.38, _Y - 50)
        case _:  # a morph of the whole face
            return np.full_like(_X, rng.uniform(0.35, 0.65))
    return np.clip(inside / 8 + 0.5, 0, 1)

"""The embedder stage: a unit vector for each face, and its quality."""

from typing import NamedTuple

import numpy as np

from ..backends import Backend
from ..errors import CcffError
from ..files import EXAMPLES, PORTRAITS
from ..media import decoding
from ..models.cards import Model
from ..ops import geometry
from ..ops.kernels import ImageBatch
from .checks import check_finite
from .faces import FaceBatch

LEAST_MARGIN = 0.2  # by which the first person's own cosine must beat the stranger's


class Embedded(NamedTuple):
    vectors: list[np.ndarray]  # unit length, (N, D) for each group
    quality: np.ndarray | None  # (N,) of the first group, if the model has that output


class Embedder:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend, self._network = model, backend, backend.load(model)

    def __call__(self, *groups: FaceBatch) -> Embedded:
        """Each group is a picture of the same faces. They all run as one batch."""
        c, stream = self._model.convention, groups[0].images.stream
        mirror = geometry.looks_left(groups[0].landmarks) & c.face_right
        ends = np.cumsum([len(group.image_index) for group in groups]).tolist()
        batch = stream.buffer("input", (ends[-1], 3, *c.template.size[::-1]))
        for (images, index, landmarks), end in zip(groups, ends, strict=True):
            affines = c.template.affines(landmarks, mirror)
            images.align(index, affines, c.template.size, c.norm, out=batch[end - len(index) : end])
        outputs = self._network(batch, stream)
        wanted = [
            output for n, (name, output) in enumerate(outputs.items()) if not n or name == "quality"
        ]
        vectors, *rated = stream.download(*wanted)
        vectors = vectors.astype(np.float32).reshape(ends[-1], -1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        check_finite(self._model, vectors, *rated)
        quality = rated[0].reshape(ends[-1])[: ends[0]].astype(np.float32) if rated else None
        return Embedded(np.split(vectors, ends[:-1]), quality)

    def check(self) -> None:
        """Refuse a model that cannot tell people apart, as when it is given the wrong range."""
        with self._backend.stream() as stream:
            pictures = [decoding.decode(EXAMPLES / name).pixels for name in PORTRAITS]
            images = ImageBatch(stream.upload("photos", pictures), stream)
            landmarks = np.reshape(list(PORTRAITS.values()), (3, 5, 2))
            first, again, stranger = self(FaceBatch(images, np.arange(3), landmarks)).vectors[0]
        if first @ again - first @ stranger < LEAST_MARGIN:
            raise CcffError(
                f"{self._model.graph} cannot tell the bundled portraits apart: two people score "
                f"{first @ stranger:.2f}, and one person {first @ again:.2f}. If it is a face "
                "recogniser, give its crop, mean and std in a model folder's card.json"
            )

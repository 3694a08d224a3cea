"""The generator stage: a frontal view of each face, with its pose and what its photo hides."""

from dataclasses import dataclass

import numpy as np

from ..backends import Backend
from ..models.cards import Model
from ..ops import geometry, kernels
from ..ops.geometry import VIEW, Template
from ..ops.kernels import ImageBatch, Normalization
from .checks import check_finite, check_shape
from .faces import FaceBatch


@dataclass(frozen=True)
class GeneratorOutput:
    """A generator's work. docs/models.md defines its further outputs, which are as it gave them."""

    views: np.ndarray  # uint8 (N, 128, 128, 3)
    framed: FaceBatch  # the views, still on the stream
    template: Template
    norm: Normalization
    affines: np.ndarray  # of the crops that it was given
    mirror: np.ndarray
    outputs: dict[str, np.ndarray]

    def poses(self) -> np.ndarray:
        """(N, 3) yaw, pitch and roll in the photo."""
        pose = self.outputs["pose"] * np.where(self.mirror[:, None], [-1, 1, -1], 1)
        tilt = np.degrees(geometry.roll_of(self.affines))
        pose[:, 2] = (pose[:, 2] + tilt + 180) % 360 - 180
        return pose

    def shown(self, sizes: np.ndarray, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """(N, K): how well photos of these sizes show each of these cells of the frontal view."""
        source = self.outputs["source"]
        source = source.reshape(len(source), 3, -1)[..., cells]
        spots = self.affines[..., :2] @ source[:, :2] + self.affines[..., 2:]
        return source[:, 2] * ((spots >= 0) & (spots <= sizes[..., None])).all(1)

    def invented(self, sizes: np.ndarray) -> np.ndarray:
        """(N,): the share of each frontal face that its photo does not show, or was painted."""
        on_face = geometry.face_radius(self.outputs["source"].shape[-1]) < 0.9
        hidden = 1 - self.shown(sizes, np.flatnonzero(on_face)[::3]).mean(1)
        if "painted" in self.outputs:
            return np.maximum(hidden, self.outputs["painted"][:, 0])
        return hidden


class Generator:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._network = model, backend.load(model)
        self._reframing = VIEW.within(model.convention.view)

    def __call__(self, faces: FaceBatch, wanted: tuple[str, ...]) -> GeneratorOutput:
        """`wanted` names the further outputs to fetch, if the model has them."""
        c, (images, index, landmarks) = self._model.convention, faces
        stream, count, numbers = images.stream, len(index), np.arange(len(index))
        mirror = geometry.looks_left(landmarks) & c.face_right
        affines = c.template.affines(landmarks, mirror)
        crops = images.align(index, affines, c.template.size, c.norm, c.fill)
        outputs = self._network(crops, stream)
        batch = next(output for name, output in outputs.items() if name not in _FURTHER)
        check_shape(self._model, batch, (count, 3, *c.view.size[::-1]))
        views = kernels.pack(batch, mirror.tolist(), c.norm, stream)
        if c.view != VIEW:
            views = ImageBatch([views], stream).align(
                numbers, np.tile(self._reframing, (count, 1, 1)), VIEW.size
            )
        further = {name: outputs[name] for name in wanted if name in outputs}
        # On a GPU, fetching every view twice to look for NaN would cost more than making it.
        pixels, sample, *rest = stream.download(
            views, batch[:1] if stream.handle else batch, *further.values()
        )
        check_finite(self._model, sample, *rest)
        for name, output in further.items():
            check_shape(self._model, output, (count, *_FURTHER[name]))
        framed = FaceBatch(
            ImageBatch([views], stream),
            numbers,
            np.broadcast_to(geometry.VIEW_LANDMARKS, landmarks.shape),
        )
        return GeneratorOutput(
            pixels,
            framed,
            c.template,
            c.norm,
            affines,
            mirror,
            dict(zip(further, rest, strict=True)),
        )


_FURTHER = {
    "pose": (3,),
    "source": (3, 32, 32),
    "blend": (2, 64, 64),
    "shape": (468, 3),
    "painted": (1,),
    "canvas": (4, 96, 96),
}

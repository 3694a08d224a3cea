"""The generator and embedder stages. Each takes faces as their images' numbers and landmarks."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import decoding, geometry, kernels
from .backends import Backend
from .errors import CcffError
from .geometry import OVAL_CENTRE, OVAL_RADII, VIEW, Template
from .kernels import Album
from .lanes import Array
from .models import Model

EXAMPLES = Path(__file__).parent / "examples"
# One person twice, then another, each with her landmarks.
_PORTRAITS = {
    "astronaut.jpg": [203, 103, 246, 106, 222, 129, 201, 143, 242, 147],
    "astronaut_turned.jpg": [132, 116, 170, 117, 163, 140, 135, 162, 167, 162],
    "hopper.jpg": [225, 199, 304, 194, 268, 239, 232, 276, 306, 272],
}
LEAST_MARGIN = 0.2  # by which the first person's own cosine must beat the stranger's


class Faces(NamedTuple):
    album: Album
    owners: np.ndarray
    landmarks: np.ndarray  # (N, 5, 2)


@dataclass(frozen=True)
class Turned:
    """A generator's work. docs/models.md defines its further outputs, which are as it gave them."""

    views: np.ndarray  # uint8 (N, 128, 128, 3)
    framed: Faces  # the views, still on the lane
    template: Template
    maps: np.ndarray  # of the crops that it was given
    mirror: np.ndarray
    outputs: dict[str, np.ndarray]

    def poses(self) -> np.ndarray:
        """(N, 3) yaw, pitch and roll in the photo."""
        pose = self.outputs["pose"] * np.where(self.mirror[:, None], [-1, 1, -1], 1)
        tilt = np.degrees(np.arctan2(-self.maps[:, 0, 1], self.maps[:, 1, 1]))
        pose[:, 2] = (pose[:, 2] + tilt + 180) % 360 - 180
        return pose

    def shown(self, sizes: np.ndarray, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """(N, K): how well photos of these sizes show each of these cells of the frontal view."""
        source = self.outputs["source"]
        source = source.reshape(len(source), 3, -1)[..., cells]
        spots = self.maps[..., :2] @ source[:, :2] + self.maps[..., 2:]
        return source[:, 2] * ((spots >= 0) & (spots <= sizes[..., None])).all(1)

    def invented(self, sizes: np.ndarray) -> np.ndarray:
        """(N,): the share of each frontal face that its photo does not show."""
        side = self.outputs["source"].shape[-1]
        y, x = (np.mgrid[:side, :side] + 0.5) * VIEW.size[0] / side
        on_face = (
            np.hypot((x - OVAL_CENTRE[0]) / OVAL_RADII[0], (y - OVAL_CENTRE[1]) / OVAL_RADII[1])
            < 0.9
        )
        return 1 - self.shown(sizes, np.flatnonzero(on_face)[::3]).mean(1)


class Generator:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._network = model, backend.load(model)
        self._reframing = VIEW.within(model.convention.view)

    def __call__(self, faces: Faces, wanted: tuple[str, ...]) -> Turned:
        """`wanted` names the further outputs to fetch, if the model has them."""
        c, (album, index, landmarks) = self._model.convention, faces
        lane, count, numbers = album.lane, len(index), np.arange(len(index))
        mirror = geometry.looks_left(landmarks) & c.face_right
        maps = c.template.maps(landmarks, mirror)
        outputs = self._network(album.align(index, maps, c.template.size, c.norm), lane)
        batch = next(output for name, output in outputs.items() if name not in _FURTHER)
        _check(self._model, batch, (count, 3, *c.view.size[::-1]))
        views = kernels.pack(batch, mirror.tolist(), c.norm, lane)
        if c.view != VIEW:
            views = Album([views], lane).align(
                numbers, np.tile(self._reframing, (count, 1, 1)), VIEW.size
            )
        further = {name: outputs[name] for name in wanted if name in outputs}
        # On a GPU, fetching every view twice to look for NaN would cost more than making it.
        pixels, sample, *rest = lane.download(
            views, batch[:1] if lane.stream else batch, *further.values()
        )
        _check_finite(self._model, sample, *rest)
        for name, output in further.items():
            _check(self._model, output, (count, *_FURTHER[name]))
        framed = Faces(
            Album([views], lane), numbers, np.broadcast_to(geometry.VIEW_LANDMARKS, landmarks.shape)
        )
        return Turned(
            pixels, framed, c.template, maps, mirror, dict(zip(further, rest, strict=True))
        )


_FURTHER = {"pose": (3,), "source": (3, 32, 32), "blend": (2, 64, 64), "shape": (468, 3)}


class Embedded(NamedTuple):
    vectors: list[np.ndarray]  # unit length, (N, D) for each group
    quality: np.ndarray | None  # (N,) of the first group, if the model has that output


class Embedder:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend, self._network = model, backend, backend.load(model)

    def __call__(self, *groups: Faces) -> Embedded:
        """Each group is a picture of the same faces. They all run as one batch."""
        c, lane = self._model.convention, groups[0].album.lane
        mirror = geometry.looks_left(groups[0].landmarks) & c.face_right
        ends = np.cumsum([len(group.owners) for group in groups]).tolist()
        batch = lane.buffer("input", (ends[-1], 3, *c.template.size[::-1]))
        for (album, index, landmarks), end in zip(groups, ends, strict=True):
            maps = c.template.maps(landmarks, mirror)
            album.align(index, maps, c.template.size, c.norm, out=batch[end - len(index) : end])
        outputs = self._network(batch, lane)
        wanted = [
            output for n, (name, output) in enumerate(outputs.items()) if not n or name == "quality"
        ]
        vectors, *rated = lane.download(*wanted)
        vectors = vectors.astype(np.float32).reshape(ends[-1], -1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        _check_finite(self._model, vectors, *rated)
        quality = rated[0].reshape(ends[-1])[: ends[0]].astype(np.float32) if rated else None
        return Embedded(np.split(vectors, ends[:-1]), quality)

    def check(self) -> None:
        """Refuse a model that cannot tell people apart, as when it is given the wrong range."""
        with self._backend.lane() as lane:
            pictures = [decoding.decode(EXAMPLES / name).pixels for name in _PORTRAITS]
            album = Album(lane.upload("photos", pictures), lane)
            landmarks = np.reshape(list(_PORTRAITS.values()), (3, 5, 2))
            first, again, stranger = self(Faces(album, np.arange(3), landmarks)).vectors[0]
        if first @ again - first @ stranger < LEAST_MARGIN:
            raise CcffError(
                f"{self._model.graph} cannot tell the bundled portraits apart: two people score "
                f"{first @ stranger:.2f}, and one person {first @ again:.2f}. If it is a face "
                "recogniser, give its crop, mean and std in a model folder's card.json"
            )


def _check(model: Model, output: Array, shape: tuple[int, ...]) -> None:
    if output.shape != shape or output.dtype != np.float32:
        raise CcffError(f"{model.graph} gave {output.dtype} {output.shape}, not float32 {shape}")


def _check_finite(model: Model, *outputs: np.ndarray) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise CcffError(f"{model.graph} gave values that are not finite")

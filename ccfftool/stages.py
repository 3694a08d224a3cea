"""The generator and embedder stages. Each takes a batch of images, with one face in each."""

from collections.abc import Sequence

import numpy as np

from . import geometry, kernels
from .backends import Backend
from .errors import CcffError
from .geometry import VIEW
from .models import Model


class Generator:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._network = model, backend.load(model.graph, model.int8)

    def __call__(
        self, images: Sequence[np.ndarray], landmarks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Views (N, 128, 128, 3), and (N, 3) yaw, pitch and roll if the model gives them."""
        c = self._model.convention
        mirror = geometry.looks_left(landmarks) & c.face_right
        maps = c.template.maps(landmarks, mirror)
        outputs = self._network(kernels.align(images, maps, c.template.size, c.norm))
        pose = outputs.pop("pose", None)
        batch = next(iter(outputs.values()))
        _check(self._model, batch, (len(images), 3, *c.view.size[::-1]))
        views = kernels.pack(batch, mirror.tolist(), c.norm)
        if c.view != VIEW:
            own = geometry.apply(
                geometry.invert(c.view.maps(geometry.VIEW_LANDMARKS)), geometry.VIEW_LANDMARKS
            )
            views = kernels.align(
                list(views), np.tile(VIEW.maps(own), (len(views), 1, 1)), VIEW.size
            )
        if pose is not None:
            _check(self._model, pose, (len(images), 3))
            pose = pose * np.where(mirror[:, None], [-1, 1, -1], 1)
            tilt = np.degrees(np.arctan2(-maps[:, 0, 1], maps[:, 1, 1]))
            pose[:, 2] = (pose[:, 2] + tilt + 180) % 360 - 180
        return views, pose


class Embedder:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._network = model, backend.load(model.graph, model.int8)

    def __call__(self, images: Sequence[np.ndarray], landmarks: np.ndarray) -> np.ndarray:
        """Unit vectors (N, D)."""
        c = self._model.convention
        maps = c.template.maps(landmarks, geometry.looks_left(landmarks) & c.face_right)
        outputs = self._network(kernels.align(images, maps, c.template.size, c.norm))
        vectors = next(iter(outputs.values())).astype(np.float32).reshape(len(images), -1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        _check(self._model, vectors, vectors.shape)
        return vectors


def _check(model: Model, output: np.ndarray, shape: tuple[int, ...]) -> None:
    if output.shape != shape or output.dtype != np.float32:
        raise CcffError(f"{model.graph} gave {output.dtype} {output.shape}, not float32 {shape}")
    if not np.isfinite(output).all():
        raise CcffError(f"{model.graph} gave values that are not finite")

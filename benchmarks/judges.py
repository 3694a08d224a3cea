"""Outside models that score our views. None of them takes part in training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ccfftool import geometry, kernels
from ccfftool.backends.cpu import CpuBackend
from ccfftool.detection import YuNetDetector, landmarks_of, sizes_of
from ccfftool.geometry import ARCFACE, Template
from ccfftool.kernels import RAW
from ccfftool.models import Convention, Model
from ccfftool.stages import Embedder

# ArcFace's template by its two midpoints, which hold on profiles too.
_CROP = Template(ARCFACE.size, tuple(map(tuple, geometry.midpoints(np.array(ARCFACE.points)))))


class Judges:
    def __init__(self, models: Path) -> None:
        backend = CpuBackend(1, exact=True)
        self._detect = YuNetDetector(Model(models / "yunet_n_dynamic.onnx", Convention(RAW)))
        self._pose = backend.load(models / "head-pose-adas-0001.onnx")
        self._embed = Embedder(Model(models / "edgeface-xs.onnx", Convention(RAW, _CROP)), backend)

    def __call__(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The central face's yaw and pitch, and its embedding: NaN if YuNet sees no face."""
        (faces,) = self._detect([image], [max(image.shape) / 5])
        if not len(faces):
            return np.full(2, np.nan), np.full(512, np.nan)
        centres = (faces[:, :2] + faces[:, 2:4]) / 2
        best = np.linalg.norm(centres - np.array(image.shape[1::-1]) / 2, axis=1).argmin()
        step = 1.1 * sizes_of(faces[best]).max() / 60
        crop_map = np.column_stack([np.eye(2) * step, centres[best] - 30 * step])
        angles = self._pose(kernels.align([image], crop_map[None], (60, 60), RAW))
        pose = np.array([angles["angle_y_fc"].item(), angles["angle_p_fc"].item()])
        return pose, self._embed([image], landmarks_of(faces[[best]]))[0]


def accuracy(scores: Sequence[np.ndarray], same: Sequence[np.ndarray]) -> float:
    """Verification over folds, each at the best threshold for the others. NaN is always wrong."""
    thresholds = np.linspace(-1, 1, 801)[:, None]
    right = np.array(
        [
            np.where(y, s > thresholds, s <= thresholds).mean(1)
            for s, y in zip(scores, same, strict=True)
        ]
    )
    chosen = (right.sum(0) - right).argmax(1)
    return float(right[np.arange(len(right)), chosen].mean())

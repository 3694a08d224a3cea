"""The models that score pictures. They are given each source face and its view alike."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..backends.cpu import CpuBackend
from ..errors import CcffError
from ..models import cards
from ..ops.detections import Detections
from ..ops.kernels import RAW, ImageBatch
from ..stages.detect import load_detector
from ..stages.embed import Embedder
from ..stages.faces import FaceBatch
from ..stages.generate import Generator

POSE_SIDE, POSE_MARGIN, POSE_OUTPUT = 60, 1.1, "angle_y_fc"  # of head-pose-adas-0001


class Judge:
    """It runs in float32, so that its figures do not depend on the processor."""

    def __init__(self, recogniser: str, detector: str, pose: Path | None) -> None:
        backend = CpuBackend(exact=True)
        self._detect = load_detector(cards.find("detector", detector), backend)
        self._embed = Embedder(cards.find("embedder", recogniser), backend)
        self._pose = (
            backend.compile(pose)
            if pose
            else Generator(cards.find("generator", "builtin"), backend)
        )

    def __call__(
        self, pictures: Sequence[np.ndarray], known: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The yaw (N,) and embedding (N, D) of each picture's central face, or NaN with none.

        `known` landmarks stand in for the embedding where the judge finds no face.
        """
        images, numbers = ImageBatch(pictures), np.arange(len(pictures))
        image_index, detections = self._detect(images, images.sizes.max(1) / 3)
        offsets = np.linalg.norm(detections.centres / images.sizes[image_index] - 0.5, axis=1)
        # The most central face of each picture, if it is near the middle.
        order = np.lexsort([offsets, image_index])
        order = order[offsets[order] < 0.3]
        with_face, first = np.unique(image_index[order], return_index=True)
        faces, found = detections[order[first]], np.isin(numbers, with_face)
        yaws = np.full(len(pictures), np.nan)
        if found.any():
            yaws[found] = self._yaws(FaceBatch(images, with_face, faces.landmarks), faces)
        spare = np.eye(5, 2)[::-1] if known is None else known
        landmarks = np.broadcast_to(spare, (len(pictures), 5, 2)).astype(float)
        landmarks[found] = faces.landmarks
        (vectors,) = self._embed(FaceBatch(images, numbers, landmarks)).vectors
        return yaws, np.where(found[:, None] | (known is not None), vectors, np.nan)

    def _yaws(self, faces: FaceBatch, detections: Detections) -> np.ndarray:
        if isinstance(self._pose, Generator):
            return self._pose(faces, ("pose",)).poses()[:, 0]
        steps = POSE_MARGIN * detections.sizes.max(1)[:, None, None] / POSE_SIDE
        affines = np.concatenate(
            [np.eye(2) * steps, detections.centres[..., None] - steps * POSE_SIDE / 2], 2
        )
        outputs = self._pose(faces.images.align(faces.image_index, affines, (POSE_SIDE,) * 2, RAW))
        if POSE_OUTPUT not in outputs:
            raise CcffError(f"the pose judge has no output {POSE_OUTPUT}: give head-pose-adas-0001")
        return outputs[POSE_OUTPUT].ravel()

"""The models that score pictures. They are given each source face and its view alike."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import models, stages
from ..backends.cpu import CpuBackend
from ..detection import centres_of, landmarks_of, load_detector, sizes_of
from ..errors import CcffError
from ..kernels import RAW, Album

POSE_SIDE, POSE_MARGIN, POSE_OUTPUT = 60, 1.1, "angle_y_fc"  # of head-pose-adas-0001


class Judge:
    """It runs in float32, so that its figures do not depend on the processor."""

    def __init__(self, recogniser: str, detector: str, pose: Path | None) -> None:
        backend = CpuBackend(exact=True)
        self._detect = load_detector(models.find("detector", detector), backend)
        self._embed = stages.Embedder(models.find("embedder", recogniser), backend)
        self._pose = (
            backend.compile(pose)
            if pose
            else stages.Generator(models.find("generator", "builtin"), backend)
        )

    def __call__(
        self, pictures: Sequence[np.ndarray], known: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The yaw (N,) and embedding (N, D) of each picture's central face, or NaN with none.

        `known` landmarks stand in for the embedding where the judge finds no face.
        """
        album, numbers = Album(pictures), np.arange(len(pictures))
        owners, rows = self._detect(album, album.sizes.max(1) / 3)
        offsets = np.linalg.norm(centres_of(rows) / album.sizes[owners] - 0.5, axis=1)
        order = [n for n in np.lexsort([-offsets, owners]) if offsets[n] < 0.3]
        faces = np.full((len(pictures), 15), np.nan)
        for n in order:  # the most central comes last
            faces[owners[n]] = rows[n]
        found, yaws = ~np.isnan(faces[:, 0]), np.full(len(pictures), np.nan)
        if found.any():
            yaws[found] = self._yaws(
                stages.Faces(album, numbers[found], landmarks_of(faces[found])), faces[found]
            )
        spare = np.eye(5, 2)[::-1] if known is None else known
        landmarks = np.where(found[:, None, None], landmarks_of(faces), spare)
        (vectors,) = self._embed(stages.Faces(album, numbers, landmarks)).vectors
        return yaws, np.where(found[:, None] | (known is not None), vectors, np.nan)

    def _yaws(self, faces: stages.Faces, rows: np.ndarray) -> np.ndarray:
        if isinstance(self._pose, stages.Generator):
            return self._pose(faces, ("pose",)).poses()[:, 0]
        steps = POSE_MARGIN * sizes_of(rows).max(1)[:, None, None] / POSE_SIDE
        maps = np.concatenate(
            [np.eye(2) * steps, centres_of(rows)[..., None] - steps * POSE_SIDE / 2], 2
        )
        outputs = self._pose(faces.album.align(faces.owners, maps, (POSE_SIDE,) * 2, RAW))
        if POSE_OUTPUT not in outputs:
            raise CcffError(f"the pose judge has no output {POSE_OUTPUT}: give head-pose-adas-0001")
        return outputs[POSE_OUTPUT].ravel()

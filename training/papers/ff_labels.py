"""FF-GAN's labels: each face's coefficients p, how much each matters, and its visibility mask."""

import numpy as np

from ccfftool.errors import CcffError
from ccfftool.face3d import morphable
from ccfftool.face3d.head import PIVOT
from ccfftool.face3d.morphable import Morphable

from ..data.pairs import FacePairs, Shot, mesh_of

PAPER_COUNTS = (199, 29, 40)  # of shape, expression and texture coefficients in 300W-LP
_CAMERA_SPREAD = np.array([0.3, 0.1, 0.5, 3, 0.1, 0.1, 0.15, 3])  # in pixels of the crop
_TEXTURE_SHARE = 0.2  # of the importance


class Labels:
    """Every coefficient is scaled to about unit variance.

    A set whose photos all bring coefficients, as 300W-LP's do, is labelled with those. Their
    model is not ours to ship, so the camera and the mask always come from `model`.
    """

    def __init__(self, faces: FacePairs, model: Morphable, counts: tuple[int, ...] | None) -> None:
        self._head, self._side = faces.head, faces.template.size[0]
        stored = [p.coefficients for p in faces.photos if p.coefficients is not None]
        self._stored = len(stored) == len(faces.photos)
        if self._stored:
            self.model, self.counts = model, counts or PAPER_COUNTS
            if any(wanted > held for wanted, held in zip(self.counts, PAPER_COUNTS, strict=True)):
                raise CcffError(f"the set has {PAPER_COUNTS} coefficients, fewer than {counts}")
            starts = np.cumsum((0, *PAPER_COUNTS))
            self._kept = np.concatenate(
                [start + np.arange(n) for start, n in zip(starts, self.counts, strict=False)]
            )
            values = np.array(stored)[:, self._kept]
            self._mean, self._spread = values.mean(0), values.std(0) + 1e-9
            # The scale of each model's coefficients is unknown, so each kind counts alike.
            reach = np.concatenate(
                [s / s.sum() for s in np.split(self._spread, np.cumsum(self.counts)[:2])]
            )
        else:
            self.model = model.truncated(counts or model.counts)
            self.counts = self.model.counts
            bases = self.model.shape_basis, self.model.expression_basis, self.model.texture_basis
            reach = np.concatenate([np.sqrt((basis**2).sum(2).mean(1)) for basis in bases])
        # A coefficient matters as far as one deviation of it moves the face's vertices.
        extent = np.append(np.sqrt(((self._head.mean - PIVOT) ** 2).mean(0)), 1)
        moves, texture = np.split(reach, [sum(self.counts[:2])])
        camera = _CAMERA_SPREAD * np.tile(extent, 2)
        parts = (camera, 0.4), (moves, 0.6 - _TEXTURE_SHARE), (texture, _TEXTURE_SHARE)
        self.importance = np.concatenate([part * share / part.sum() for part, share in parts])
        scale = self._side / 128
        self._level = np.array([scale, 0, 0, PIVOT[0] * scale, 0, scale, 0, PIVOT[1] * scale])

    def __call__(self, shot: Shot) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """p, the p of the mirror image, and the mask (1, side, side)."""
        if self._stored:
            assert shot.photo.coefficients is not None
            rest = (shot.photo.coefficients[self._kept] - self._mean) / self._spread
        else:
            colours = self.model.colours(shot.photo.pixels, mesh_of(shot.photo))
            colours = (colours + colours[self._head.twin].astype(float)) / 2  # as either side up
            rest = np.append(self.model.fit_shape(shot.mesh.shape), self.model.fit_texture(colours))
        cameras = [
            morphable.camera(m) for m in (shot.mesh, self._head.flipped(shot.mesh, self._side))
        ]
        p, mirrored = (np.append((c.ravel() - self._level) / _CAMERA_SPREAD, rest) for c in cameras)
        return p, mirrored, self.model.mask(shot.mesh.shape, cameras[0], self._side)[None]

"""The 3D morphable face model: shape, expression and texture as linear bases over the mesh.

Each basis is (K, 468, 3), scaled so that its coefficients have unit variance over the photos
that it was learned from. Shapes are in head space, and textures are RGB of 0 to 255.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..errors import CcffError
from ..models.cards import BUILTIN
from ..ops import geometry
from ..ops.geometry import VIEW
from .head import PIVOT, VERTICES, Head, Mesh, rotation

FILE = "model.npz"
_BASES = ("shape_basis", "expression_basis", "texture_basis")
_SHAPE_NOISE = 0.5  # pixels: how far a fit trusts each vertex, against the prior


@dataclass(frozen=True)
class Morphable:
    head: Head
    texture_mean: np.ndarray
    shape_basis: np.ndarray
    expression_basis: np.ndarray
    texture_basis: np.ndarray

    @classmethod
    def load(cls, folder: Path = BUILTIN / "face") -> "Morphable":
        if not (folder / FILE).is_file():
            raise CcffError(f"{folder} is not a 3D face model: it has no {FILE}")
        with np.load(folder / FILE, allow_pickle=False) as stored:
            head = Head(*(stored[field.name] for field in fields(Head)))
            return cls(head, *(stored[key].astype(float) for key in ("texture_mean", *_BASES)))

    def save(self, folder: Path) -> None:
        bases = {key: getattr(self, key).astype(np.float16) for key in ("texture_mean", *_BASES)}
        np.savez_compressed(folder / FILE, allow_pickle=False, **vars(self.head), **bases)

    @property
    def counts(self) -> tuple[int, ...]:
        """Of shape, expression and texture coefficients."""
        return tuple(len(getattr(self, key)) for key in _BASES)

    def truncated(self, counts: tuple[int, ...]) -> "Morphable":
        if any(wanted > held for wanted, held in zip(counts, self.counts, strict=True)):
            raise CcffError(f"the face model has {self.counts} coefficients, fewer than {counts}")
        return replace(
            self, **{k: getattr(self, k)[:n] for k, n in zip(_BASES, counts, strict=True)}
        )

    def shape(self, coefficients: np.ndarray) -> np.ndarray:
        """(468, 3) from the shape coefficients followed by the expression's."""
        return self.head.mean + (coefficients @ self._geometry).reshape(VERTICES, 3)

    def fit_shape(self, shape: np.ndarray) -> np.ndarray:
        return self._solver @ (shape - self.head.mean).ravel()

    def texture(self, coefficients: np.ndarray) -> np.ndarray:
        return self.texture_mean + np.tensordot(coefficients, self.texture_basis, 1)

    def fit_texture(self, colours: np.ndarray) -> np.ndarray:
        basis = self.texture_basis.reshape(-1, 3 * VERTICES)  # its rows are orthogonal
        return basis @ (colours - self.texture_mean).ravel() / (basis**2).sum(1)

    def colours(self, image: np.ndarray, mesh: Mesh) -> np.ndarray:
        """Each vertex's colour in a photo. A hidden vertex takes its mirror image's."""
        x, y = np.clip(mesh.points, 0, np.array(image.shape[1::-1]) - 1).astype(int).T
        seen, twin = self.visibility(mesh.shape, camera(mesh))[:, None], self.head.twin
        return np.where(seen >= seen[twin] - 0.5, image[y, x], image[y, x][twin])

    def visibility(self, shape: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """For each vertex, from 1 where the camera sees it to 0 where the face hides it."""
        seen = (shape - PIVOT) @ _turn(matrix).T + [96, 54, 0]
        front = self._bare.draw(seen, (192, 128))[..., 2]
        x, y = seen[:, :2].astype(int).clip(0, (191, 127)).T
        return np.clip(2 - np.nan_to_num(front[y, x] - seen[:, 2]) / 4, 0, 1)

    def mask(self, shape: np.ndarray, matrix: np.ndarray, side: int) -> np.ndarray:
        """(side, side) over a view: 1 on the part of the frontal face that the camera sees."""
        front = np.column_stack([shape * side / VIEW.size[0], self.visibility(shape, matrix)])
        return np.nan_to_num(self._bare.draw(front, (side, side))[..., 3])

    @cached_property
    def _bare(self) -> Head:
        """Without the rings."""
        triangles = self.head.triangles
        return replace(self.head, triangles=triangles[triangles.max(1) < VERTICES])

    @cached_property
    def _geometry(self) -> np.ndarray:
        return np.concatenate([self.shape_basis, self.expression_basis]).reshape(-1, 3 * VERTICES)

    @cached_property
    def _solver(self) -> np.ndarray:
        basis = self._geometry
        return np.linalg.solve(basis @ basis.T + _SHAPE_NOISE**2 * np.eye(len(basis)), basis)


def camera(mesh: Mesh) -> np.ndarray:
    """The weak-perspective matrix (2, 4) that best projects a mesh's shape onto its points."""
    turn = rotation(mesh.pose)[:2]
    fit = geometry.similarity((mesh.shape - PIVOT) @ turn.T, mesh.points)
    return np.column_stack([fit[:, :2] @ turn, fit[:, 2]])


def project(shape: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (shape - PIVOT) @ matrix[:, :3].T + matrix[:, 3]


def _turn(matrix: np.ndarray) -> np.ndarray:
    """The rotation nearest to a camera's."""
    left, _, right = np.linalg.svd(matrix[:, :3], full_matrices=False)
    rows = left @ right
    return np.vstack([rows, np.cross(*rows)])

"""A 3D head around a 468-vertex face, and its poses.

Head space is the frontal view's: x to the right and y down in view pixels, z toward the viewer.
A pose is (yaw, pitch, roll) in degrees, applied in that order: positive is toward the picture's
right, up and clockwise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from ..ops import geometry
from ..ops.kernels import Size

VERTICES = 468
PIVOT = np.array([*geometry.VIEW.points[0], 0.0])  # between the eyes
# Vertices whose means are the five landmarks, in the MediaPipe face mesh's numbering.
_LANDMARKS = np.array([[33, 133], [362, 263], [1, 4], [61, 61], [291, 291]])

# Rings of vertices continue the face's outline over ears, hair and neck, then the background.
# Each has a scale, and a depth behind the outline at the top, near side, far side and chin.
_RINGS = np.array([[1.15, 6, 6, 5, 18], [1.35, 13, 36, 6, 24]])
_BACKDROP = (1.7, 2.4, 7.0)  # flat rings, which do not foreshorten as the head turns
RING_COUNT = len(_RINGS) + len(_BACKDROP)


class Mesh(NamedTuple):
    """A face fitted to a photo."""

    shape: np.ndarray  # (468, 3) in head space, symmetric
    pose: np.ndarray
    points: np.ndarray  # (468, 2) in the photo


def rotation(pose: ArrayLike) -> np.ndarray:
    angles = np.radians(np.asarray(pose, float))
    (sy, sp, sr), (cy, cp, cr) = np.sin(angles).tolist(), np.cos(angles).tolist()
    nodded = np.array([[cy, 0, sy], [sp * sy, cp, -sp * cy], [-cp * sy, sp, cp * cy]])
    return np.array([[cr, -sr, 0], [sr, cr, 0], [0, 0, 1]]) @ nodded


def pose_of(matrix: np.ndarray) -> np.ndarray:
    yaw, roll = np.arctan2(-matrix[2, 0], matrix[2, 2]), np.arctan2(-matrix[0, 1], matrix[1, 1])
    return np.degrees([yaw, np.arcsin(np.clip(matrix[2, 1], -1, 1)), roll])


def landmarks_on(vertices: np.ndarray) -> np.ndarray:
    return vertices[..., _LANDMARKS, :].mean(-2)


def in_view(shape: np.ndarray) -> np.ndarray:
    """Scale and shift an upright shape so that its eyes and mouth sit as in a view."""
    eyes, mouth = geometry.midpoints(landmarks_on(shape))
    span = geometry.VIEW.points[1][1] - geometry.VIEW.points[0][1]
    return (shape - eyes) * (span / (mouth[1] - eyes[1])) + PIVOT


@dataclass(frozen=True)
class Head:
    mean: np.ndarray  # (468, 3), a typical face
    outline: np.ndarray  # the vertices around the face's edge
    twin: np.ndarray  # each vertex's mirror image
    triangles: np.ndarray  # of the face and the rings

    def mirrored(self, shape: np.ndarray) -> np.ndarray:
        return shape[self.twin] * [-1, 1, 1] + [2 * PIVOT[0], 0, 0]

    def flipped(self, mesh: Mesh, width: float) -> Mesh:
        """The mesh in the mirror image of its photo."""
        points = mesh.points[self.twin] * [-1, 1] + [width, 0]
        return Mesh(mesh.shape, mesh.pose * [-1, 1, -1], points)

    def posed(self, shape: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """The whole head (V, 3), turned about the point between its eyes. It looks right."""
        edge = shape[self.outline]
        spokes = (edge - edge.mean(0)) * [1, 1, 0]
        across, down = (spokes[:, :2] / np.linalg.norm(spokes, axis=1, keepdims=True)).T
        sides = np.maximum(np.column_stack([-down, -across, across, down]), 0) ** 2
        rings = [
            edge + spokes * (scale - 1) - np.outer(sides @ depths, [0, 0, 1])
            for scale, *depths in _RINGS
        ]
        solid = (np.concatenate([shape, *rings]) - PIVOT) @ rotation(pose).T + PIVOT
        spokes = spokes @ rotation(pose * [0, 0, 1]).T
        flat = [
            solid[-len(edge) :] + spokes * (scale - _RINGS[-1, 0]) - [0, 0, 40 * scale]
            for scale in _BACKDROP
        ]
        return np.concatenate([solid, *flat])

    def pinned(self, mesh: Mesh) -> np.ndarray:
        """The posed head with its face moved onto the mesh's points, where a picture shows it."""
        head = self.posed(mesh.shape, mesh.pose)
        fit = geometry.similarity(head[:VERTICES, :2], mesh.points)
        head = np.column_stack([geometry.apply(fit, head[:, :2]), head[:, 2]])
        slip = mesh.points - head[:VERTICES, :2]
        head[:, :2] += np.concatenate([slip, np.tile(slip[self.outline], (RING_COUNT, 1))])
        return head

    def draw(self, vertices: np.ndarray, size: Size) -> np.ndarray:
        """(H, W, C): the nearest surface's x, y, z and further columns of `vertices`, or NaN."""
        return _kernels.rasterize(vertices, self.triangles, size[1], size[0])

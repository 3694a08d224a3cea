"""A 3D head around a 468-vertex face, and its poses.

Head space is the frontal view's: x to the right and y down in view pixels, z toward the viewer.
A pose is (yaw, pitch, roll) in degrees, applied in that order: positive is toward the picture's
right, up and clockwise.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

from ccfftool import geometry

VERTICES = 468
PIVOT = np.array([*geometry.VIEW.points[0], 0.0])  # between the eyes
# Vertices whose means are the five landmarks, in the MediaPipe face mesh's numbering.
_LANDMARKS = np.array([[33, 133], [362, 263], [1, 4], [61, 61], [291, 291]])

# Rings of vertices continue the face's outline over ears, hair and neck, then the background.
# Each has a scale, and a depth behind the outline at the top, near side, far side and chin.
_RINGS = np.array([[1.15, 6, 6, 5, 18], [1.35, 13, 36, 6, 24]])
_BACKDROP = (1.7, 2.4, 7.0)  # flat rings, which do not foreshorten as the head turns


def rotation(pose: np.ndarray) -> np.ndarray:
    return Rotation.from_euler("yxz", pose, degrees=True).as_matrix()


def pose_of(matrix: np.ndarray) -> np.ndarray:
    return Rotation.from_matrix(matrix).as_euler("yxz", degrees=True)


def landmarks_on(points: np.ndarray) -> np.ndarray:
    return points[..., _LANDMARKS, :].mean(-2)


def in_view(shape: np.ndarray) -> np.ndarray:
    """Scale and shift an upright shape so that its eyes and mouth sit as in a view."""
    eyes, mouth = geometry.midpoints(landmarks_on(shape))
    span = geometry.VIEW.points[1][1] - geometry.VIEW.points[0][1]
    return (shape - eyes) * (span / (mouth[1] - eyes[1])) + PIVOT


def rigid_fit(shape: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, float]:
    """The rotation and scale that best carry `shape` onto `seen`, both (V, 3)."""
    shape, seen = shape - shape.mean(0), seen - seen.mean(0)
    matrix = Rotation.align_vectors(seen, shape)[0].as_matrix()
    return matrix, float((seen * (shape @ matrix.T)).sum() / (shape**2).sum())


@dataclass(frozen=True)
class Head:
    mean: np.ndarray  # (468, 3), a typical face
    outline: np.ndarray  # the vertices around the face's edge
    twin: np.ndarray  # each vertex's mirror image

    @cached_property
    def triangles(self) -> np.ndarray:
        # The outline and each ring are spread apart, so that no triangle jumps over one.
        edge = self.mean[self.outline, :2]
        centre, points = edge.mean(0), self.mean[:, :2].copy()
        spokes = edge - centre
        points[self.outline] = centre + spokes * 1.15
        rings = [centre + spokes * 1.5 * 1.3**n for n in range(len(_RINGS) + len(_BACKDROP))]
        return Delaunay(np.concatenate([points, *rings])).simplices.astype(np.int32)

    def mirrored(self, shape: np.ndarray) -> np.ndarray:
        return shape[self.twin] * [-1, 1, 1] + [2 * PIVOT[0], 0, 0]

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

    def pinned(self, shape: np.ndarray, pose: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The posed head with its face moved onto `points` (468, 2), where a picture shows it."""
        head = self.posed(shape, pose)
        fit = geometry.similarity(head[:VERTICES, :2], points)
        head = np.column_stack([geometry.apply(fit, head[:, :2]), head[:, 2]])
        slip = points - head[:VERTICES, :2]
        rings = np.tile(slip[self.outline], (len(_RINGS) + len(_BACKDROP), 1))
        head[:, :2] += np.concatenate([slip, rings])
        return head

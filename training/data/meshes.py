"""Fits a 3D face to each training photo: its frontal shape, its pose and its visible points."""

from pathlib import Path

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from ccfftool.backends.cpu import CpuBackend
from ccfftool.face3d.head import (
    PIVOT,
    VERTICES,
    Head,
    Mesh,
    in_view,
    landmarks_on,
    pose_of,
    rotation,
)
from ccfftool.ops import geometry, kernels
from ccfftool.ops.detections import Detections

from .dataset import head_from

_SIDE = 192
_FIRM = np.r_[0, 8:30]  # of CFP's points
_UNIT = kernels.Normalization((0.0, 0.0, 0.0), (255.0, 255.0, 255.0))


def read_head(obj: Path) -> Head:
    """The outline and symmetry of MediaPipe's canonical face."""
    lines = [line.split() for line in obj.read_text().splitlines() if line.strip()]
    shape = np.array([line[1:] for line in lines if line[0] == "v"], float) * [1, -1, 1]
    faces = np.array([[int(v.split("/")[0]) - 1 for v in f[1:]] for f in lines if f[0] == "f"])
    edges = np.sort(np.stack([faces, np.roll(faces, 1, 1)], -1).reshape(-1, 2))
    edges, uses = np.unique(edges, axis=0, return_counts=True)
    twin = np.linalg.norm(shape[:, None] * [-1, 1, 1] - shape, axis=-1).argmin(1)
    return head_from(in_view(shape), np.unique(edges[uses == 1]), twin)


class DenseLandmarks:
    """MediaPipe's face mesh network. It is sound to about 50 degrees of yaw."""

    def __init__(self, graph: Path, backend: CpuBackend, head: Head) -> None:
        self._network, self._head = backend.compile(graph), head

    def __call__(self, image: np.ndarray, face: Detections) -> np.ndarray | None:
        """Points (468, 3) in the photo, or None where the mirrored photo gives others."""
        centre, size = face.centres, face.sizes.max()
        first = self._look(image, centre, size, geometry.tilt(face.landmarks), False)[:, :2]
        centre, size = (first.min(0) + first.max(0)) / 2, np.ptp(first, axis=0).max()
        tilt = geometry.tilt(landmarks_on(first))
        a, b = (self._look(image, centre, size, tilt, mirror) for mirror in (False, True))
        mesh = (a + b) / 2
        doubt = np.linalg.norm((a - b)[:, :2], axis=1).mean() / size
        drift = np.linalg.norm(landmarks_on(mesh[:, :2]) - face.landmarks, axis=1).mean() / size
        return mesh if doubt < 0.025 and drift < 0.06 else None

    def _look(
        self, image: np.ndarray, centre: np.ndarray, size: float, tilt: np.ndarray, mirror: bool
    ) -> np.ndarray:
        turn = 1.5 * size / _SIDE * np.exp(1j * tilt)
        affine = geometry.from_turn(turn, centre @ [1, 1j] - turn * _SIDE / 2 * (1 + 1j))
        if mirror:
            affine = geometry.mirrored(affine, _SIDE)
        crop = kernels.align([image], affine[None], (_SIDE, _SIDE), _UNIT)
        mesh, _ = self._network(np.ascontiguousarray(crop.transpose(0, 2, 3, 1))).values()
        mesh = mesh.reshape(VERTICES, 3)[self._head.twin if mirror else slice(None)]
        return np.column_stack([geometry.apply(affine, mesh[:, :2]), -mesh[:, 2] * abs(turn)])


def unturn(head: Head, seen: np.ndarray) -> Mesh:
    centred = (points - points.mean(0) for points in (seen, head.mean))
    matrix = Rotation.align_vectors(*centred)[0].as_matrix()
    shape = in_view(seen @ matrix)
    return Mesh((shape + head.mirrored(shape)) / 2, pose_of(matrix), seen[:, :2])


def remove_pose_bias(meshes: list[Mesh]) -> None:
    """Faces have the same shape at every angle, so what varies with pose is the teacher's bias."""
    yaw, pitch = np.array([mesh.pose[:2] for mesh in meshes]).T / 45
    terms = np.column_stack([np.ones_like(yaw), abs(yaw), yaw**2, pitch, pitch**2, pitch * yaw**2])
    shapes = np.array([mesh.shape.ravel() for mesh in meshes])
    weights = np.linalg.lstsq(terms, shapes)[0]
    for mesh, bias in zip(meshes, terms[:, 1:] @ weights[1:], strict=True):
        mesh.shape[:] -= bias.reshape(VERTICES, 3)


def match_fiducials(head: Head, frontals: list[tuple[Mesh, np.ndarray]]) -> np.ndarray:
    """The vertex under each of CFP's 30 points, which lie on the picture's left in a frontal."""
    distance = np.median(
        [
            np.linalg.norm(points[:, None] - mesh.points, axis=-1) / np.ptp(mesh.points[:, 1])
            for mesh, points in frontals
        ],
        axis=0,
    )
    # The first nine follow the jaw, which in a profile is the mesh's edge.
    distance[:9, np.setdiff1d(np.arange(VERTICES), head.outline)] = np.inf
    return distance.argmin(1)


def fit_profile(head: Head, shape: np.ndarray, vertices: np.ndarray, points: np.ndarray) -> Mesh:
    """Turn a person's frontal shape onto the 30 points of their profile, then bend it to fit."""
    flip = np.array([1 if points[21, 0] > points[0, 0] else -1, 1])  # nose against ear
    points, anchors = points * flip, shape[vertices] - PIVOT

    def placed(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        turned = (anchors @ rotation(np.append(angles, 0)).T)[:, :2]
        # The jaw's points slide along it from photo to photo, so only its ends place the face.
        into_head = geometry.similarity(points[_FIRM], turned[_FIRM])
        return into_head, geometry.apply(into_head, points) - turned

    # Half a face says little about yaw near 90 degrees, so weak priors settle it.
    angles = least_squares(
        lambda a: np.append(placed(a)[1][_FIRM].ravel(), (a - [80, 0]) * 0.4), [75.0, 0.0]
    ).x
    matrix = rotation(np.append(angles, 0))
    into_head, misfit = placed(angles)
    to_photo = geometry.invert(into_head)

    # The bend is the same on both sides of the face, and keeps the photo's expression.
    folded = np.column_stack([abs(shape[:, 0] - PIVOT[0]), shape[:, 1:]])
    spline = RBFInterpolator(folded[vertices], misfit, kernel="linear", smoothing=1.0)
    bend = spline(folded)
    seen = geometry.apply(to_photo, ((shape - PIVOT) @ matrix.T)[:, :2] + bend) * flip
    # Where the jaw's points fall along it is too loose to reshape the face with.
    inner = np.exp(-((folded[:, :1] / 28) ** 2))
    bent = in_view(shape + (bend @ matrix[:2]) * [0, 1, 1] * inner)
    roll = np.degrees(geometry.roll_of(to_photo))
    pose = np.array([angles[0] * flip[0], angles[1], roll * flip[0]])
    return Mesh(bent, pose, seen if flip[0] > 0 else seen[head.twin])

"""Face alignment, shared by inference and training.

Coordinates are continuous: a pixel's centre is at +0.5. Landmarks are (..., 5, 2): the eye on
the picture's left, the other eye, the nose tip, then the mouth corners in the same order.
An affine map is (..., 2, 3), and takes crop coordinates to image coordinates.
"""

from dataclasses import dataclass

import numpy as np

from .kernels import Size

MIRRORED = [1, 0, 2, 4, 3]  # the landmarks' order in a mirrored picture
_MIDPOINTS = np.array([[0.5, 0.5, 0, 0, 0], [0, 0, 0, 0.5, 0.5]])


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]


def midpoints(landmarks: np.ndarray) -> np.ndarray:
    """The points (..., 2, 2) midway between the eyes, and between the mouth corners."""
    return _MIDPOINTS @ landmarks


def similarity(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The least-squares map of rotation, scale and shift from points `start` to `end`."""
    a, b = _complex(start), _complex(end)
    a_mean, b_mean = a.mean(-1), b.mean(-1)
    a = a - a_mean[..., None]
    turn = (b * a.conj()).sum(-1) / (a * a.conj()).sum(-1)
    return from_turn(turn, b_mean - turn * a_mean)


def from_turn(turn: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The map z -> turn * z + shift of the complex plane."""
    columns = np.stack([turn, 1j * turn, shift], -1)
    return np.stack([columns.real, columns.imag], -2)


def apply(affines: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ affines[..., :2].mT + affines[..., None, :, 2]


def invert(affines: np.ndarray) -> np.ndarray:
    linear = np.linalg.inv(affines[..., :2])
    return np.concatenate([linear, -linear @ affines[..., 2:]], -1)


def mirrored(affines: np.ndarray, width: float) -> np.ndarray:
    """The affines of the same crops, flipped left to right."""
    return affines @ [[-1, 0, width], [0, 1, 0], [0, 0, 1]]


def scale_of(affines: np.ndarray) -> np.ndarray:
    """Image pixels per crop pixel."""
    return np.hypot(affines[..., 0, 0], affines[..., 1, 0])


def roll_of(affines: np.ndarray) -> np.ndarray:
    """The clockwise angle of a crop in its image, in radians, whether or not it is mirrored."""
    return np.arctan2(-affines[..., 0, 1], affines[..., 1, 1])


def face_radius(side: int) -> np.ndarray:
    """(side, side) over a view: 0 in the middle of a typical face, and 1 at its outline."""
    axis = (np.arange(side) + 0.5) * VIEW.size[0] / side
    x, y = (
        (axis - centre) / radius for centre, radius in zip(OVAL_CENTRE, OVAL_RADII, strict=True)
    )
    return np.hypot(x, y[:, None])


def tilt(landmarks: np.ndarray) -> np.ndarray:
    """The clockwise angle of the eye-to-mouth axis from straight down, in radians."""
    axis = _complex(midpoints(landmarks))
    return np.angle((axis[..., 1] - axis[..., 0]) * -1j)


def nose_offset(landmarks: np.ndarray) -> np.ndarray:
    """How far the nose lies to the right of the eye-to-mouth axis, in lengths of that axis."""
    axis = _complex(midpoints(landmarks))
    nose = _complex(landmarks[..., 2, :]) - axis[..., 0]
    return -(nose / (axis[..., 1] - axis[..., 0])).imag


def looks_left(landmarks: np.ndarray) -> np.ndarray:
    return nose_offset(landmarks) < 0


def turned_box(boxes: np.ndarray, affines: np.ndarray) -> np.ndarray:
    """Carry [x1, y1, x2, y2] through a map, as the bounds of the ellipse that it holds."""
    centre = apply(affines, (boxes[..., None, :2] + boxes[..., None, 2:]) / 2)[..., 0, :]
    radii = (boxes[..., None, 2:] - boxes[..., None, :2]) / 2
    half = np.linalg.norm(affines[..., :2] * radii, axis=-1)
    return np.concatenate([centre - half, centre + half], -1)


@dataclass(frozen=True)
class Template:
    """Where a face sits in a crop of `size`.

    `points` holds the five landmarks, or only their two midpoints. Five-point alignment
    collapses on profiles, where the eyes coincide, so the built-in models use two.
    """

    size: Size
    points: tuple[tuple[float, float], ...]

    def affines(self, landmarks: np.ndarray, mirror: np.ndarray | bool = False) -> np.ndarray:
        """The affines that put faces in place, mirrored where asked."""
        sign = np.where(np.asarray(mirror)[..., None, None], [[-1.0, 1.0]], [[1.0, 1.0]])
        seen = np.where(sign[..., :1] < 0, landmarks[..., MIRRORED, :], landmarks) * sign
        points = np.array(self.points)
        return similarity(points, midpoints(seen) if len(points) == 2 else seen) * sign.mT

    def scaled(self, factor: float) -> "Template":
        width, height = (round(side * factor) for side in self.size)
        return Template((width, height), tuple((x * factor, y * factor) for x, y in self.points))

    def within(self, other: "Template") -> np.ndarray:
        """The map that cuts this crop from a crop of `other`."""
        return self.affines(apply(invert(other.affines(VIEW_LANDMARKS)), VIEW_LANDMARKS))


# Every view is framed like this, whichever generator made it.
VIEW = Template((128, 128), ((64.0, 54.0), (64.0, 90.0)))
# A typical frontal face's landmarks in a view.
VIEW_LANDMARKS = np.array([[47.5, 54], [80.5, 54], [64, 72], [50, 90], [78, 90]])
OVAL_CENTRE, OVAL_RADII = (64, 69), (38, 50)  # and its outline
# InsightFace's template, whose published values put pixel centres on whole numbers.
ARCFACE = Template(
    (112, 112),
    (
        (38.7946, 52.1963),
        (74.0318, 52.0014),
        (56.5252, 72.2366),
        (42.0493, 92.8655),
        (71.2299, 92.7041),
    ),
)

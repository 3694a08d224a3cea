"""3D face profiling: turns a photographed head, and gives the true flow back to the front."""

from dataclasses import dataclass

import cv2
import numpy as np

from ccfftool import _kernels, geometry
from ccfftool.geometry import VIEW
from ccfftool.kernels import Size

from .head import VERTICES, Head, landmarks_on
from .meshes import Mesh
from .networks import FLOW_SIDE, GENERATOR_CROP, VIEW_LEFT


@dataclass(frozen=True)
class Subject:
    """A photographed head. Where it looked left, it is held mirrored, so that it looks right."""

    head: Head
    image: np.ndarray
    shape: np.ndarray
    pose: np.ndarray
    vertices: np.ndarray  # (V, 3): x and y in `image`, and depth

    @classmethod
    def of(cls, head: Head, image: np.ndarray, mesh: Mesh, mirror: bool) -> "Subject":
        shape, pose, points = mesh
        if mirror:
            image, pose = cv2.flip(image, 1), pose * [-1, 1, -1]
            points = points[head.twin] * [-1, 1] + [image.shape[1], 0]
        return cls(head, image, shape, pose, head.pinned(shape, pose, points))

    def render(self, vertices: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The head with its mesh at `vertices`, and a mask of what the photo covers."""
        drawn = _draw(self.head, np.column_stack([vertices, self.vertices[:, :2]]), size)
        spots = np.nan_to_num(drawn[..., 3:] - 0.5, nan=-9, copy=False)
        picture = cv2.remap(self.image, spots, None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
        return picture, within(spots, self.image)

    def turned(self, pose: np.ndarray) -> np.ndarray:
        return self.head.posed(self.shape, pose)

    def frontal(self) -> tuple[np.ndarray, np.ndarray]:
        return self.render(self.turned(np.zeros(3)), VIEW.size)


def within(spots: np.ndarray, image: np.ndarray) -> np.ndarray:
    x, y = spots[..., 0], spots[..., 1]
    return (x > -1) & (y > -1) & (x < image.shape[1]) & (y < image.shape[0])


def landmarks(vertices: np.ndarray) -> np.ndarray:
    return landmarks_on(vertices[:, :2])


def into_crop(vertices: np.ndarray, crop_map: np.ndarray) -> np.ndarray:
    points = geometry.apply(geometry.invert(crop_map), vertices[:, :2])
    return np.column_stack([points, vertices[:, 2]])


def _draw(head: Head, vertices: np.ndarray, size: Size) -> np.ndarray:
    return _kernels.rasterize(vertices, head.triangles, size[1], size[0])


def silhouette(head: Head, vertices: np.ndarray, size: Size) -> np.ndarray:
    """1 on the head, falling to 0 across the first flat ring."""
    solid = np.arange(len(vertices)) < VERTICES + 2 * len(head.outline)
    return np.nan_to_num(_draw(head, np.column_stack([vertices, solid]), size)[..., 3])


def true_flow(subject: Subject, vertices: np.ndarray) -> np.ndarray:
    """For a head at `vertices` in the generator's crop, (4, 32, 32) over the frontal view.

    The channels are the flow in x and y, how well the crop shows that part, and a face mask.
    """
    cell = VIEW.size[0] / FLOW_SIDE
    on_face = np.arange(len(vertices)) < VERTICES
    front = np.column_stack([subject.turned(np.zeros(3)) / cell, vertices, on_face])
    x, y, z, face = np.nan_to_num(_draw(subject.head, front, (FLOW_SIDE,) * 2)[..., 3:]).transpose(
        2, 0, 1
    )

    width, height = (side // 2 for side in GENERATOR_CROP.size)
    nearest = _draw(subject.head, vertices * [0.5, 0.5, 1], (width, height))[..., 2]
    cover = nearest[(y / 2).astype(int).clip(0, height - 1), (x / 2).astype(int).clip(0, width - 1)]
    unhidden = np.clip(2 - np.nan_to_num(cover - z) / 5, 0, 1)
    # A surface seen edge on, or from behind, has few pixels to give.
    facing = np.clip((np.gradient(x, cell, axis=1) - 0.15) / 0.45, 0, 1)
    centres = (np.arange(FLOW_SIDE) + 0.5) * cell
    flow = [x - centres - VIEW_LEFT, y - centres[:, None]]
    return np.stack([*flow, unhidden * facing, face]).astype(np.float32)

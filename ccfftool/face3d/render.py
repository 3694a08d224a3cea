"""3D face profiling: draws a photographed head at another angle."""

from dataclasses import dataclass

import cv2
import numpy as np

from ..ops import geometry
from ..ops.geometry import VIEW, Template
from ..ops.kernels import Size
from .head import VERTICES, Head, Mesh, landmarks_on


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
        if mirror:
            image, mesh = cv2.flip(image, 1), head.flipped(mesh, image.shape[1])
        return cls(head, image, mesh.shape, mesh.pose, head.pinned(mesh))

    def render(self, vertices: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The head with its mesh at `vertices`, and a mask of what the photo covers."""
        drawn = self.head.draw(np.column_stack([vertices, self.vertices[:, :2] - 0.5]), size)
        x, y = (cv2.patchNaNs(cv2.extractChannel(drawn, n), -9) for n in (3, 4))
        picture = cv2.remap(self.image, x, y, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
        return picture, (x > -1) & (y > -1) & (x < self.image.shape[1]) & (y < len(self.image))

    def turned(self, pose: np.ndarray) -> np.ndarray:
        return self.head.posed(self.shape, pose)

    def aligned(self, pose: np.ndarray, template: Template) -> tuple[np.ndarray, np.ndarray]:
        """The vertices at `pose`, and the affine that would align a photo of them."""
        vertices = self.turned(pose)
        return vertices, template.affines(landmarks(vertices))

    def framed(self, pose: np.ndarray, template: Template) -> np.ndarray:
        """The vertices at `pose`, in that photo's crop."""
        return into_crop(*self.aligned(pose, template))

    def frontal(self) -> tuple[np.ndarray, np.ndarray]:
        return self.render(self.turned(np.zeros(3)), VIEW.size)


def landmarks(vertices: np.ndarray) -> np.ndarray:
    return landmarks_on(vertices[:, :2])


def into_crop(vertices: np.ndarray, affine: np.ndarray) -> np.ndarray:
    points = geometry.apply(geometry.invert(affine), vertices[:, :2])
    return np.column_stack([points, vertices[:, 2]])


def silhouette(head: Head, vertices: np.ndarray, size: Size) -> np.ndarray:
    """1 on the head, falling to 0 across the first flat ring."""
    solid = np.arange(len(vertices)) < VERTICES + 2 * len(head.outline)
    small = head.draw(np.column_stack([vertices / 2, solid]), (size[0] // 2, size[1] // 2))
    return cv2.resize(np.nan_to_num(small[..., 3]), size)

"""What lies around a view in a wider picture: the photo, turned as the view's edge is."""

import cv2
import numpy as np

from ..ops import geometry
from ..ops.geometry import VIEW
from .generate import GeneratorOutput

MARGIN = 14  # a view's pixels: the flow reaches this far where a generator keeps the photo


def completed(
    generated: GeneratorOutput, n: int, in_view: np.ndarray, side: int, photo: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Face `n`'s whole picture, and its mask.

    `in_view` maps the picture into the view. `photo` is the same picture unturned, with equal
    margins, and its mask as a fourth plane.
    """
    source, canvas = (generated.outputs[name][n] for name in ("source", "canvas"))
    if generated.mirror[n]:  # as the generator saw it
        in_view = in_view * [[-1], [1]] + [[0, 0, VIEW.size[0]], [0, 0, 0]]
    into_crop = VIEW.within(generated.template)
    in_crop = into_crop @ np.vstack([in_view, [0, 0, 1]])

    cell = VIEW.size[0] / source.shape[-1]
    axis = (np.arange(source.shape[-1]) + 0.5) * cell
    flow = source[:2].transpose(1, 2, 0) - geometry.apply(into_crop, _grid(axis))
    shift = (flow @ np.linalg.inv(in_crop[:, :2]).T).astype(np.float32)
    start = np.arange(side, dtype=np.float32) + (len(photo) - side) // 2
    spots = _grid(start) + sampled(shift, in_view / cell, side)
    turned = cv2.remap(photo, spots, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)

    planes = np.ascontiguousarray(canvas.transpose(1, 2, 0), np.float32)
    planes[..., :3] = planes[..., :3] * generated.norm.std + planes[..., 3:] * generated.norm.mean
    paint = sampled(planes, in_crop * len(planes) / generated.template.size[0], side)
    share = paint[..., 3]
    picture = turned[..., :3] * (1 - share[..., None]) + paint[..., :3]
    invented = turned[..., 3] * (1 - share) + 255 * share
    return cv2.convertScaleAbs(picture.clip(0)), cv2.convertScaleAbs(invented)


def sampled(
    picture: np.ndarray, affine: np.ndarray, side: int, how: int = cv2.INTER_LINEAR
) -> np.ndarray:
    # OpenCV puts pixels' centres on whole numbers.
    shifted = np.column_stack([affine[:, :2], affine @ [0.5, 0.5, 1] - 0.5])
    flags = how | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(picture, shifted, (side, side), None, flags, cv2.BORDER_REPLICATE)


def _grid(axis: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(axis, axis), -1)

"""The csrc/ kernels on host arrays. csrc/pixel.h gives their formulas.

Images are uint8 (H, W, 3) RGB and may differ in size within a batch. With a `Normalization`
the result is a network's input, float32 (N, 3, H, W). Without one it is uint8 (N, H, W, 3).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from . import _kernels

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Normalization:
    """(value - mean) / std on values of 0 to 255, listed in the network's channel order."""

    mean: tuple[float, ...] = (127.5, 127.5, 127.5)
    std: tuple[float, ...] = (127.5, 127.5, 127.5)
    bgr: bool = False


RAW = Normalization((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


def _batch(count: int, size: Size, norm: Normalization | None) -> np.ndarray:
    width, height = size
    if norm is None:
        return np.empty((count, height, width, 3), np.uint8)
    return np.empty((count, 3, height, width), np.float32)


def align(
    images: Sequence[np.ndarray],
    maps: ArrayLike,
    size: Size,
    norm: Normalization | None = None,
    fill: float | None = None,
) -> np.ndarray:
    """Cut a crop from each image, through `maps` (N, 2, 3) from crop to image coordinates.

    Outside the image lies the grey level `fill`, or with None the nearest edge pixel.
    """
    out, by = _batch(len(images), size, norm), norm or RAW
    _kernels.align(tuple(images), maps, out, by.mean, by.std, by.bgr, fill, 0)
    return out


def resize(
    images: Sequence[np.ndarray],
    steps: ArrayLike,
    size: Size,
    norm: Normalization | None = None,
    fill: float = 128,
) -> np.ndarray:
    """Scale each image into the top left of a `fill` canvas.

    `steps` (N, 2) is the width and height of an output pixel, in the image's pixels.
    """
    out, by = _batch(len(images), size, norm), norm or RAW
    _kernels.resize(tuple(images), steps, out, by.mean, by.std, by.bgr, fill, 0)
    return out


def pack(batch: np.ndarray, mirror: Sequence[bool], norm: Normalization) -> np.ndarray:
    """Turn a network's float32 (N, 3, H, W) output into RGB bytes, mirroring where asked."""
    out = _batch(len(batch), (batch.shape[3], batch.shape[2]), None)
    _kernels.pack(batch, mirror, out, norm.mean, norm.std, norm.bgr, 0)
    return out

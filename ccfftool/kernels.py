"""The csrc/ kernels, on a lane's arrays. csrc/pixel.h gives their formulas.

Images are uint8 (H, W, 3) RGB and may differ in size within a batch. With a `Normalization`
the result is a network's input, float32 (N, 3, H, W). Without one it is uint8 (N, H, W, 3).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from . import _kernels
from .lanes import HOST, Array, Lane

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Normalization:
    """(value - mean) / std on values of 0 to 255, listed in the network's channel order."""

    mean: tuple[float, ...] = (127.5, 127.5, 127.5)
    std: tuple[float, ...] = (127.5, 127.5, 127.5)
    bgr: bool = False


RAW = Normalization((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


def _batch(lane: Lane, count: int, size: Size, norm: Normalization | None, name: str) -> Array:
    width, height = size
    if norm is None:
        return lane.buffer(name, (count, height, width, 3), np.uint8)
    return lane.buffer("input", (count, 3, height, width))


class Album:
    """Images that are on a lane, picked by their numbers. A 4-D array is a stack of images."""

    def __init__(self, images: Sequence[Array], lane: Lane = HOST) -> None:
        self.lane, self._images = lane, _kernels.Images(tuple(images))

    @property
    def sizes(self) -> np.ndarray:
        """(N, 2) widths and heights."""
        return self._images.sizes()

    def align(
        self,
        index: np.ndarray,
        maps: ArrayLike,
        size: Size,
        norm: Normalization | None = None,
        fill: float | None = None,
        out: Array | None = None,
    ) -> Array:
        """Cut crops through `maps` (N, 2, 3), from crop to image coordinates.

        Outside the image lies the grey level `fill`, or with None the nearest edge pixel.
        """
        out = _batch(self.lane, len(index), size, norm, "crops") if out is None else out
        by = norm or RAW
        _kernels.align(
            self._images, index, maps, out, by.mean, by.std, by.bgr, fill, self.lane.stream
        )
        return out

    def resize(
        self,
        index: np.ndarray,
        windows: ArrayLike,
        steps: ArrayLike,
        size: Size,
        norm: Normalization | None = None,
        fill: float = 128,
    ) -> Array:
        """Scale each window [x1, y1, x2, y2] into the top left of a `fill` canvas.

        `steps` (N, 2) is the width and height of an output pixel, in the image's pixels.
        """
        out, by = _batch(self.lane, len(index), size, norm, "crops"), norm or RAW
        _kernels.resize(
            self._images,
            index,
            windows,
            steps,
            out,
            by.mean,
            by.std,
            by.bgr,
            fill,
            self.lane.stream,
        )
        return out


def align(
    images: Sequence[np.ndarray],
    maps: ArrayLike,
    size: Size,
    norm: Normalization | None = None,
    fill: float | None = None,
) -> np.ndarray:
    """A crop from each image, on the host."""
    return Album(images).align(np.arange(len(images)), maps, size, norm, fill)


def pack(batch: Array, mirror: Sequence[bool], norm: Normalization, lane: Lane = HOST) -> Array:
    """Turn a network's float32 (N, 3, H, W) output into RGB bytes, mirroring where asked."""
    out = _batch(lane, len(batch), (batch.shape[3], batch.shape[2]), None, "packed")
    _kernels.pack(batch, mirror, out, norm.mean, norm.std, norm.bgr, lane.stream)
    return out


def gather(grid: Array, logit: float, lane: Lane = HOST) -> tuple[np.ndarray, np.ndarray]:
    """Decode the cells of a dense detector's grid that are over `logit`.

    Gives, on the host, each one's picture in the batch (K,), in order, and its face (K, 15).
    """
    count, _, rows, columns = grid.shape
    table = lane.buffer("candidates", (count * rows * columns + 1, 16))
    _kernels.gather(grid, logit, table, lane.stream)
    (found,) = lane.download(table[1 : 1 + int(lane.download(table[:1])[0][0, 0])])
    found = found[found[:, 0].argsort()].astype(float)
    return found[:, 0].astype(int) // (rows * columns), found[:, 1:]

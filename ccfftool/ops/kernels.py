"""The csrc/ kernels, on a stream's arrays. The headers there give their formulas.

Images are uint8 (H, W, 3) RGB and may differ in size within a batch. With a `Normalization`
the result is a network's input, float32 (N, 3, H, W). Without one it is uint8 (N, H, W, 3).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .streams import HOST, Array, Stream

Size = tuple[int, int]  # width, height
_PARTS = 10  # kParts in csrc/enlarge.h


@dataclass(frozen=True)
class Normalization:
    """(value - mean) / std on values of 0 to 255, listed in the network's channel order."""

    mean: tuple[float, ...] = (127.5, 127.5, 127.5)
    std: tuple[float, ...] = (127.5, 127.5, 127.5)
    bgr: bool = False


RAW = Normalization((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


class Warped(NamedTuple):
    """On the host: a generator's views, and its outputs that say how it made them."""

    views: np.ndarray  # uint8 (N, S, S, 3)
    source: np.ndarray
    blend: np.ndarray
    mirror: list[bool]  # whether each view has been mirrored since


def _batch(stream: Stream, count: int, size: Size, norm: Normalization | None, name: str) -> Array:
    width, height = size
    if norm is None:
        return stream.buffer(name, (count, height, width, 3), np.uint8)
    return stream.buffer("input", (count, 3, height, width))


class ImageBatch:
    """Images that are on a stream, picked by their numbers. A 4-D array is a stack of images."""

    def __init__(self, images: Sequence[Array], stream: Stream = HOST) -> None:
        self.stream, self._images = stream, _kernels.Images(tuple(images))

    @property
    def sizes(self) -> np.ndarray:
        """(N, 2) widths and heights."""
        return self._images.sizes()

    def align(
        self,
        index: np.ndarray,
        affines: ArrayLike,
        size: Size,
        norm: Normalization | None = None,
        fill: float | None = None,
        out: Array | None = None,
    ) -> Array:
        """Cut crops through `affines` (N, 2, 3), from crop to image coordinates.

        Outside the image lies the grey level `fill`, or with None the nearest edge pixel.
        """
        out = _batch(self.stream, len(index), size, norm, "crops") if out is None else out
        by = norm or RAW
        _kernels.align(
            self._images, index, affines, out, by.mean, by.std, by.bgr, fill, self.stream.handle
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
        out, by = _batch(self.stream, len(index), size, norm, "crops"), norm or RAW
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
            self.stream.handle,
        )
        return out

    def enlarge(
        self, index: np.ndarray, affines: np.ndarray, crop_size: Size, made: Warped, side: int
    ) -> Array:
        """uint8 views of any `side`, warped and blended afresh from these images.

        `affines` and `crop_size` are those of the crops that the generator was given.
        """
        stream, (count, small, *_) = self.stream, made.views.shape
        crops = _kernels.Images((self.align(index, affines, crop_size),))
        # The floats go first, so that they are aligned.
        source, blend, views = stream.upload("warped", (made.source, made.blend, made.views))
        parts = stream.buffer("input", (count, small, small, _PARTS))
        _kernels.unblend(crops, views, source, blend, made.mirror, parts, stream.handle)
        out = _batch(stream, count, (side, side), None, "enlarged")
        finer = affines * [small / side, small / side, 1]
        _kernels.enlarge(self._images, index, finer, parts, out, stream.handle)
        return out


def align(
    images: Sequence[np.ndarray],
    affines: ArrayLike,
    size: Size,
    norm: Normalization | None = None,
    fill: float | None = None,
) -> np.ndarray:
    """A crop from each image, on the host."""
    return ImageBatch(images).align(np.arange(len(images)), affines, size, norm, fill)


def pack(batch: Array, mirror: Sequence[bool], norm: Normalization, stream: Stream = HOST) -> Array:
    """Turn a network's float32 (N, 3, H, W) output into RGB bytes, mirroring where asked."""
    out = _batch(stream, len(batch), (batch.shape[3], batch.shape[2]), None, "packed")
    _kernels.pack(batch, mirror, out, norm.mean, norm.std, norm.bgr, stream.handle)
    return out


def decode_boxes(grid: Array, logit: float, stream: Stream = HOST) -> tuple[np.ndarray, np.ndarray]:
    """Decode the cells of a dense detector's grid that are over `logit`.

    Gives, on the host, each one's picture in the batch (K,), in order, and a Detections table.
    """
    count, _, rows, columns = grid.shape
    table = stream.buffer("candidates", (count * rows * columns + 1, 16))
    _kernels.decode_boxes(grid, logit, table, stream.handle)
    (found,) = stream.download(table[1 : 1 + int(stream.download(table[:1])[0][0, 0])])
    found = found[found[:, 0].argsort()].astype(float)
    return found[:, 0].astype(int) // (rows * columns), found[:, 1:]

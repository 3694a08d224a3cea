"""Detected faces: boxes, scores and five landmarks each."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from . import geometry


class Detections:
    """N faces, or with no leading axis, one. Indexing picks faces, as it does an array's rows.

    The fields are views of one table, whose layout the kernels and stored training sets share.
    """

    __slots__ = ("table",)
    COLUMNS = 15

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @classmethod
    def of(cls, *, boxes: np.ndarray, scores: ArrayLike, landmarks: ArrayLike) -> "Detections":
        faces = cls(np.empty((*boxes.shape[:-1], cls.COLUMNS)))
        faces.boxes[...], faces.scores[...], faces.landmarks[...] = boxes, scores, landmarks
        return faces

    @classmethod
    def joined(cls, parts: Iterable["Detections"]) -> "Detections":
        """With no parts, no faces."""
        return cls(np.vstack([np.empty((0, cls.COLUMNS), np.float32), *(p.table for p in parts)]))

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4): x1, y1, x2, y2."""
        return self.table[..., :4]

    @property
    def scores(self) -> np.ndarray:
        """(N,): from 0 to 1."""
        return self.table[..., 4]

    @property
    def landmarks(self) -> np.ndarray:
        """(N, 5, 2), in the order that geometry.py gives."""
        return self.table[..., 5:].reshape(*self.table.shape[:-1], 5, 2)

    @property
    def sizes(self) -> np.ndarray:
        """(N, 2): widths and heights."""
        return self.boxes[..., 2:] - self.boxes[..., :2]

    @property
    def centres(self) -> np.ndarray:
        return (self.boxes[..., :2] + self.boxes[..., 2:]) / 2

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator["Detections"]:
        return map(Detections, self.table)

    def __getitem__(self, index: Any) -> "Detections":
        return Detections(self.table[index])

    def __setitem__(self, index: Any, faces: "Detections") -> None:
        self.table[index] = faces.table

    def astype(self, dtype: type) -> "Detections":
        """A copy."""
        return Detections(self.table.astype(dtype))

    def scaled(self, factors: ArrayLike, shifts: ArrayLike = (0, 0)) -> "Detections":
        """Each face times its factor, plus its shift (N, 2)."""
        factors, shifts = np.asarray(factors)[..., None], np.asarray(shifts)
        return Detections.of(
            boxes=self.boxes * factors + np.tile(shifts, 2),
            scores=self.scores,
            landmarks=self.landmarks * factors[..., None] + shifts[..., None, :],
        )

    def transformed(self, affines: np.ndarray) -> "Detections":
        """Landmarks keep their order, so a caller that mirrors must swap them."""
        return Detections.of(
            boxes=geometry.turned_box(self.boxes, affines),
            scores=self.scores,
            landmarks=geometry.apply(affines, self.landmarks),
        )


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of boxes (..., 4), with broadcasting."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared)


def nms(image_index: np.ndarray, faces: Detections, most: float, span: float) -> np.ndarray:
    """Non-maximum suppression within each image. csrc/boxes.h defines `most` and `span`."""
    return _kernels.nms(image_index, faces.table, most, span)


def vote(
    anchor_index: np.ndarray,
    anchors: Detections,
    image_index: np.ndarray,
    candidates: Detections,
    least_iou: float,
) -> tuple[Detections, np.ndarray]:
    """Box voting: for each anchor, the mean of the candidates on it, and their best score."""
    means, best = _kernels.vote(
        anchor_index, anchors.table, image_index, candidates.table, least_iou
    )
    return Detections(means), best

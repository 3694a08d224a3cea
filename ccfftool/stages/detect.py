"""The detector stage: a scan over a coarse pyramid, then a refinement of each proposal.

The refinement runs the same network on an upright crop of a fixed size. It weeds out false alarms,
and makes the landmarks independent of the photo's size and the head's roll.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends import LARGEST_CANVAS, Backend
from ..errors import CcffError
from ..models.cards import Model
from ..ops import geometry, kernels
from ..ops.detections import Detections, iou, nms, vote
from ..ops.kernels import ImageBatch, Size
from ..ops.streams import Array, Stream

Found = tuple[np.ndarray, Detections]  # each face's image, in order, and the faces
STRIDE = 8  # of the dense layout's grid
PYRAMID_RATIO = 4
REFINEMENTS = 5  # the most refinements that a face gets
REFINE_AGAIN_FROM = 0.3  # the score of the last one
SETTLED_TURN, SETTLED_OVERLAP = 0.15, 0.7  # radians and IoU, from one refinement to the next
MIRRORED_FROM = 0.2  # of `geometry.nose_offset`. Nearer to frontal, its sign is partly chance
FAINTEST = 0.02  # the least score that is looked at, where a face is known to be
KEEP_FROM = 0.7  # of the smallest wanted height: a box can be smaller than its face
SAME_FACE = 0.6  # of the smaller of two boxes lies within the other
SAME_SIZE = 6  # a ratio of areas. Past it, a false proposal must not hide the faces within it
BEYOND_DOUBT = 0.9  # the score of a face that does hide the proposals within it


class _Tile(NamedTuple):
    """A part of one level of a pyramid."""

    canvas: Size
    window: tuple[int, int, int, int]  # x1, y1, x2, y2 in the image
    step: float  # image pixels for each of the canvas's


class Detector(ABC):
    smallest: int  # the face height that the network finds reliably, in its own pixels
    largest: int
    refine_side: int  # the side of the refinement's crop, of which the face fills half
    propose_from: float
    accept_from: float
    _norm: kernels.Normalization | None = None  # how `_scan` takes its batch

    def __init__(self, model: Model, backend: Backend) -> None:
        self.accept_from = model.convention.threshold or self.accept_from
        self.propose_from = model.convention.proposal_threshold or self.propose_from
        self._backend = backend

    @abstractmethod
    def _scan(self, batch: Array, stream: Stream, least: float) -> Found:
        """The candidates in a batch of canvases that score over `least`."""

    def __call__(self, images: ImageBatch, heights: np.ndarray) -> Found:
        """Each image's faces of about `heights` pixels and taller, by falling score."""
        image_index, faces = self._propose(images, heights)
        self._settle_outermost_first(images, image_index, faces)
        good = faces.scores >= self.accept_from
        good &= faces.sizes.max(-1) >= KEEP_FROM * heights[image_index]
        kept = np.flatnonzero(good)[nms(image_index[good], faces[good], SAME_FACE, math.inf)]
        return image_index[kept], faces[kept]

    def within(self, images: ImageBatch, image_index: np.ndarray, boxes: np.ndarray) -> Detections:
        """The face in each box, however faint. With no sign of one, a typical face that scores 0.

        Tools draw boxes around anything from the features to the shoulders, so the first look
        takes whatever face best fits the box.
        """
        faces = Detections.of(boxes=boxes, scores=0, landmarks=0)
        typical = (geometry.VIEW_LANDMARKS - geometry.OVAL_CENTRE) / (2 * geometry.OVAL_RADII[1])
        faces.landmarks[:] = faces.centres[:, None] + typical * faces.sizes.max(-1)[:, None, None]
        for part in self._parts(np.arange(len(faces))):
            affines, (index, found) = self._look(images, image_index[part], faces[part], FAINTEST)
            found = found.transformed(affines[index])
            fits = found.scores**2 * iou(found.boxes, boxes[part][index]) ** 0.5
            order = np.lexsort([-fits, index])
            order = order[fits[order] > 0]
            seen, first = np.unique(index[order], return_index=True)
            faces[part[seen]] = found[order[first]]
        settled = faces.astype(float)
        self._settle(images, image_index, settled)
        better = (settled.scores > 0) & (iou(settled.boxes, faces.boxes) > 0.3)
        faces[better] = settled[better]
        return faces

    def _settle_outermost_first(
        self, images: ImageBatch, image_index: np.ndarray, faces: Detections
    ) -> None:
        """Refine the proposals, in place. Those within a face that is beyond doubt just score 0.

        A face that is too large for one level of the pyramid gives several proposals there, on its
        parts. Each would take some refinements to grow into that same face.
        """
        waiting = np.ones(len(faces), bool)
        while True:
            ranked = faces.astype(float)
            ranked.scores[:] = np.where(waiting, faces.sizes.prod(-1), math.inf)
            rivals = np.flatnonzero(waiting | (faces.scores >= BEYOND_DOUBT))
            outermost = rivals[nms(image_index[rivals], ranked[rivals], SAME_FACE, math.inf)]
            if not len(due := np.sort(outermost[waiting[outermost]])):
                break
            settled = faces[due]
            self._settle(images, image_index[due], settled)
            faces[due], waiting[due] = settled, False
        faces.scores[waiting] = 0

    def _settle(self, images: ImageBatch, image_index: np.ndarray, faces: Detections) -> None:
        """Refine the faces, in place."""
        pending = np.arange(len(faces))
        for look in range(REFINEMENTS):
            before = faces[pending]
            for part in self._parts(pending):
                faces[part] = self._refine(images, image_index[part], faces[part])
            after = faces[pending]
            again = _unsettled(before, after)
            if not look:  # a turned face's landmarks depend the most on how it was framed
                again |= abs(geometry.nose_offset(after.landmarks)) > MIRRORED_FROM
            pending = pending[again & (after.scores > REFINE_AGAIN_FROM)]

    def _parts(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        batch = self._backend.canvases((self.refine_side,) * 2)
        return (numbers[start : start + batch] for start in range(0, len(numbers), batch))

    def _propose(self, images: ImageBatch, heights: np.ndarray) -> Found:
        alike = defaultdict(list)
        for n, key in enumerate(np.column_stack([images.sizes, heights]).tolist()):
            alike[tuple(key)].append(n)
        # Group every image's tiles by canvas size, so that they run as batches.
        by_canvas: dict[Size, list[tuple[_Tile, list[int]]]] = defaultdict(list)
        for (columns, rows, height), members in alike.items():
            for tile in self._tiles(int(columns), int(rows), height):
                by_canvas[tile.canvas].append((tile, members))

        indices, found = [], []
        for size, tiles in by_canvas.items():
            counts = [len(members) for _, members in tiles]
            numbers = np.concatenate([members for _, members in tiles])
            windows = np.repeat([tile.window for tile, _ in tiles], counts, 0)
            steps = np.repeat([tile.step for tile, _ in tiles], counts)
            batch = self._backend.canvases(size)
            for start in range(0, len(numbers), batch):
                part = slice(start, start + batch)
                both_ways = steps[part, None].repeat(2, 1)
                canvases = images.resize(numbers[part], windows[part], both_ways, size, self._norm)
                index, faces = self._scan(canvases, images.stream, self.propose_from)
                indices.append(numbers[start + index])
                found.append(faces.scaled(steps[start + index], windows[start + index, :2]))
        image_index, faces = np.concatenate(indices), Detections.joined(found)
        sizes = faces.sizes.max(-1) / heights[image_index]
        order = np.flatnonzero(sizes >= 0.9 * KEEP_FROM)
        order = order[image_index[order].argsort(kind="stable")]
        image_index, faces = image_index[order], faces[order]
        best = nms(image_index, faces, SAME_FACE, SAME_SIZE)
        return image_index[best], vote(image_index[best], faces[best], image_index, faces, 0.5)[0]

    def _tiles(self, columns: int, rows: int, height: float) -> Iterator[_Tile]:
        step = height / self.smallest
        while True:
            side, shared = int(LARGEST_CANVAS * step), int(1.5 * self.largest * step)
            for y in range(0, max(1, rows - shared), side - shared):
                for x in range(0, max(1, columns - shared), side - shared):
                    right, bottom = min(x + side, columns), min(y + side, rows)
                    size = math.ceil((right - x) / step), math.ceil((bottom - y) / step)
                    yield _Tile(self._backend.canvas(size), window=(x, y, right, bottom), step=step)
            # A face that fills the frame is somewhat taller than the frame's short side.
            if step * self.largest >= 1.4 * min(rows, columns):
                return
            step *= PYRAMID_RATIO

    def _look(
        self, images: ImageBatch, image_index: np.ndarray, faces: Detections, least: float
    ) -> tuple[np.ndarray, Found]:
        """The affines of an upright crop of each face, and the candidates in those crops.

        A turned face is always shown looking right, so that its mirror image gets the same answer.
        """
        side = self.refine_side
        turn = faces.sizes.max(-1) * 2 / side * np.exp(1j * geometry.tilt(faces.landmarks))
        affines = geometry.from_turn(turn, faces.centres @ [1, 1j] - turn * (side / 2) * (1 + 1j))
        mirror = geometry.nose_offset(faces.landmarks) < -MIRRORED_FROM
        affines[mirror] @= np.array([[-1, 0, side], [0, 1, 0], [0, 0, 1]])
        crops = images.align(image_index, affines, (side, side), self._norm, fill=128)
        index, found = self._scan(crops, images.stream, least)
        swapped = mirror[index]
        found.landmarks[swapped] = found.landmarks[swapped][:, geometry.MIRRORED]
        return affines, (index, found)

    def _refine(self, images: ImageBatch, image_index: np.ndarray, faces: Detections) -> Detections:
        affines, candidates = self._look(images, image_index, faces, self.propose_from)
        middle = np.tile(np.array([0.3, 0.25, 0.7, 0.75]) * self.refine_side, (len(faces), 1))
        anchors = Detections.of(boxes=middle, scores=0, landmarks=0)
        means, scores = vote(np.arange(len(faces)), anchors, *candidates, 0.3)
        faces, confirmed = faces.astype(float), scores > 0
        faces[confirmed] = means[confirmed].transformed(affines[confirmed])
        faces.scores[:] = scores
        return faces


def _unsettled(before: Detections, after: Detections) -> np.ndarray:
    """Which faces were framed so badly that their refinement needs repeating."""
    turn = geometry.tilt(after.landmarks) - geometry.tilt(before.landmarks)
    turned = np.cos(turn) < math.cos(SETTLED_TURN)
    moved = iou(before.boxes, after.boxes) < SETTLED_OVERLAP
    return turned | moved


class DenseDetector(Detector):
    """A graph in the built-in detector's layout."""

    smallest, largest, refine_side = 16, 68, 96
    propose_from, accept_from = 0.2, 0.6

    def __init__(self, model: Model, backend: Backend) -> None:
        super().__init__(model, backend)
        self._model, self._network, self._norm = model, backend.load(model), model.convention.norm

    def _scan(self, batch: Array, stream: Stream, least: float) -> Found:
        grid = next(iter(self._network(batch, stream).values()))
        shape = (len(batch), 15, *(side // STRIDE for side in batch.shape[2:]))
        if grid.shape != shape:
            raise CcffError(f"{self._model.graph} gave a grid of shape {grid.shape}, not {shape}")
        image_index, table = kernels.decode_boxes(grid, math.log(least / (1 - least)), stream)
        return image_index, Detections(table)


class YuNetDetector(Detector):
    """YuNet, as OpenCV runs it: on the CPU, whatever the back end."""

    smallest, largest, refine_side = 24, 160, 160
    propose_from, accept_from = 0.4, 0.7

    def __init__(self, model: Model, backend: Backend) -> None:
        super().__init__(model, backend)
        self._graph = np.fromfile(model.graph, np.uint8)
        self._local = threading.local()

    def _scan(self, batch: Array, stream: Stream, least: float) -> Found:
        import cv2

        size = batch.shape[2], batch.shape[1]
        if not hasattr(self._local, "net"):
            # OpenCV 5 warns of a default of its own each time that it makes this detector.
            cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
            no_config = np.empty(0, np.uint8)
            self._local.net = cv2.FaceDetectorYN.create("onnx", self._graph, no_config, size)
        self._local.net.setInputSize(size)
        self._local.net.setScoreThreshold(least)
        found = []
        for canvas in stream.download(batch)[0]:
            rows = self._local.net.detect(cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1]
            found.append(np.empty((0, 15)) if rows is None else rows)
        corners, sizes, points, scores = np.split(np.concatenate(found), [2, 4, 14], 1)
        faces = Detections.of(
            boxes=np.hstack([corners, corners + sizes]),
            scores=scores[:, 0],
            landmarks=points.reshape(-1, 5, 2),
        )
        return np.repeat(np.arange(len(found)), [len(each) for each in found]), faces


def load_detector(model: Model, backend: Backend) -> Detector:
    if model.convention.layout == "yunet":
        return YuNetDetector(model, backend)
    return DenseDetector(model, backend)

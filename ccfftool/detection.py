"""Finds faces: a scan over a coarse pyramid, then a close look at each proposal.

The close look runs the same network on an upright crop of a fixed size. It weeds out false
alarms, and makes the landmarks independent of the photo's size and the head's tilt.

Faces are rows of 15 floats: the box [x1, y1, x2, y2], the score, then five landmarks.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from . import geometry, kernels
from .backends import Backend
from .models import Model

BOX, SCORE, POINTS = np.s_[..., :4], np.s_[..., 4], np.s_[..., 5:]
STRIDE = 8  # of the dense layout's grid
PYRAMID_RATIO = 4
TILE = 1024  # the largest canvas, which bounds memory when small faces are sought in a big photo
LOOKS = 3  # the most close looks that a face gets
KEEP_FROM = 0.7  # of the smallest wanted height: a box can be smaller than its face
BATCH_PIXELS = 1 << 17  # a batch's activations stay near the processor's cache


def landmarks_of(faces: np.ndarray) -> np.ndarray:
    return faces[POINTS].reshape(*faces.shape[:-1], 5, 2)


def sizes_of(faces: np.ndarray) -> np.ndarray:
    return faces[..., 2:4] - faces[..., :2]


def moved(faces: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """The faces (N, 15) carried through maps that do not mirror."""
    points = geometry.apply(maps, landmarks_of(faces)).reshape(-1, 10)
    return np.column_stack([geometry.turned_box(faces[BOX], maps), faces[SCORE], points])


def overlap(a: np.ndarray, b: np.ndarray, of_smaller: bool = False) -> np.ndarray:
    """Intersection over union, or over the smaller box, with broadcasting."""
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    area_a, area_b = sizes_of(a).prod(-1), sizes_of(b).prod(-1)
    return shared / (np.minimum(area_a, area_b) if of_smaller else area_a + area_b - shared)


def suppress(faces: np.ndarray) -> np.ndarray:
    """The best face of each cluster of overlapping or nested ones, by falling score."""
    faces, kept = faces[np.argsort(-faces[SCORE], kind="stable")], []
    while len(faces) > 1:
        kept.append(faces[:1])
        faces = faces[1:][overlap(faces[0], faces[1:], of_smaller=True) < 0.6]
    return np.concatenate([*kept, faces])


def vote(candidates: np.ndarray, members: np.ndarray) -> np.ndarray:
    """For each row of `members` (N, K), the weighted mean of those of the K candidates.

    The single best candidate would jump from cell to cell with a little noise.
    """
    weights = members * candidates[SCORE] ** 4
    return weights @ candidates / weights.sum(-1, keepdims=True)


def _merged(candidates: np.ndarray) -> np.ndarray:
    return vote(candidates, overlap(suppress(candidates)[:, None], candidates) > 0.5)


class Detector(ABC):
    smallest: int  # the face height that the network finds reliably, in its own pixels
    largest: int
    close_up: int  # the side of the close look's crop, of which the face fills half
    propose_from: float
    accept_from: float
    _norm: kernels.Normalization | None = None  # how `_scan` takes its batch

    @abstractmethod
    def _scan(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's picture in the batch (K,), and the candidates (K, 15)."""

    def __call__(self, images: Sequence[np.ndarray], heights: Sequence[float]) -> list[np.ndarray]:
        """Each image's faces of about `heights` pixels and taller, by falling score."""
        if not images:
            return []
        proposals = self._propose(images, heights)
        owners = np.repeat(np.arange(len(images)), [len(faces) for faces in proposals])
        faces = np.concatenate(proposals)
        batch, pending = BATCH_PIXELS // self.close_up**2, np.arange(len(faces))
        for _ in range(LOOKS):
            before = faces[pending]
            for start in range(0, len(pending), batch):
                part = pending[start : start + batch]
                faces[part] = self._look_closely([images[n] for n in owners[part]], faces[part])
            pending = pending[_unsettled(before, faces[pending])]
        good = faces[SCORE] >= self.accept_from
        good &= sizes_of(faces).max(-1) >= KEEP_FROM * np.asarray(heights)[owners]
        return [suppress(faces[good & (owners == n)]) for n in range(len(images))]

    def _propose(self, images: Sequence[np.ndarray], heights: Sequence[float]) -> list[np.ndarray]:
        # Group every image's tiles by canvas size, so that they run as batches.
        groups = defaultdict(list)
        for n, (image, height) in enumerate(zip(images, heights, strict=True)):
            for tile, step, corner in self._tiles(image, height):
                size = _canvas(tile.shape[1] / step), _canvas(len(tile) / step)
                groups[size].append((tile, n, step, corner))

        owners, found = [], []
        for size, members in groups.items():
            batch = max(1, BATCH_PIXELS // math.prod(size))
            for start in range(0, len(members), batch):
                tiles, *facts = zip(*members[start : start + batch], strict=True)
                numbers, steps, corners = map(np.array, facts)
                canvases = kernels.resize(tiles, np.column_stack([steps, steps]), size, self._norm)
                index, faces = self._scan(canvases)
                faces[BOX] = faces[BOX] * steps[index, None] + np.tile(corners[index], 2)
                faces[POINTS] = faces[POINTS] * steps[index, None] + np.tile(corners[index], 5)
                owners.append(numbers[index])
                found.append(faces)
        owner, faces = np.concatenate(owners), np.concatenate(found)
        owner[sizes_of(faces).max(-1) < 0.9 * KEEP_FROM * np.asarray(heights)[owner]] = -1
        return [_merged(faces[owner == n]) for n in range(len(images))]

    def _tiles(
        self, image: np.ndarray, height: float
    ) -> Iterator[tuple[np.ndarray, float, tuple[int, int]]]:
        """The parts of each pyramid level, with the level's step and each part's corner."""
        rows, columns = image.shape[:2]
        step = height / self.smallest
        while True:
            side, shared = int(TILE * step), int(1.5 * self.largest * step)
            for y in range(0, max(1, rows - shared), side - shared):
                for x in range(0, max(1, columns - shared), side - shared):
                    yield image[y : y + side, x : x + side], step, (x, y)
            # A face that fills the frame is somewhat taller than the frame's short side.
            if step * self.largest >= 1.4 * min(rows, columns):
                return
            step *= PYRAMID_RATIO

    def _look_closely(self, images: Sequence[np.ndarray], faces: np.ndarray) -> np.ndarray:
        side, centres = self.close_up, (faces[:, :2] + faces[:, 2:4]) / 2
        turn = sizes_of(faces).max(-1) * 2 / side * np.exp(1j * geometry.tilt(landmarks_of(faces)))
        maps = geometry.from_turn(turn, centres @ [1, 1j] - turn * (side / 2) * (1 + 1j))
        index, seen = self._scan(kernels.align(images, maps, (side, side), self._norm, fill=128))

        central = overlap(seen, np.array([0.3, 0.25, 0.7, 0.75]) * side) > 0.3
        members = (index == np.arange(len(faces))[:, None]) & central
        scores, faces = (members * seen[SCORE]).max(-1, initial=0), faces.copy()
        confirmed = scores > 0
        faces[confirmed] = moved(vote(seen, members[confirmed]), maps[confirmed])
        faces[SCORE] = scores
        return faces


def _unsettled(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Which faces were framed so badly that their close look needs repeating."""
    turn = np.cos(geometry.tilt(landmarks_of(after)) - geometry.tilt(landmarks_of(before)))
    return (after[SCORE] > 0) & ((turn < math.cos(0.25)) | (overlap(before, after) < 0.6))


def _canvas(pixels: float) -> int:
    """Round a side up to one of few sizes: the runtime prepares each new shape once."""
    unit = 32 if pixels <= 256 else 64
    return math.ceil(pixels / unit) * unit


def decode_dense(cells: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Faces from the dense layout's cells (K, 15). docs/models.md defines the channels."""
    origin = (np.column_stack([columns, rows]) + 0.5) * STRIDE
    size = np.exp(cells[:, 3:5].astype(np.float64)) * 4 * STRIDE
    unit = size.max(-1, keepdims=True)
    centre = origin + cells[:, 1:3] * unit
    points = np.tile(origin, 5) + cells[:, 5:] * unit
    return np.column_stack(
        [centre - size / 2, centre + size / 2, 1 / (1 + np.exp(-cells[:, 0])), points]
    )


class DenseDetector(Detector):
    """A graph in the built-in detector's layout."""

    smallest, largest, close_up = 16, 68, 96
    propose_from, accept_from = 0.3, 0.6

    def __init__(self, model: Model, backend: Backend) -> None:
        self._network, self._norm = backend.load(model.graph, model.int8), model.convention.norm

    def _scan(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (grid,) = self._network(batch).values()
        logit = math.log(self.propose_from / (1 - self.propose_from))
        index, rows, columns = np.nonzero(grid[:, 0] > logit)
        return index, decode_dense(grid[index, :, rows, columns], columns, rows)


class YuNetDetector(Detector):
    """YuNet, as OpenCV runs it."""

    smallest, largest, close_up = 24, 160, 160
    propose_from, accept_from = 0.4, 0.7

    def __init__(self, model: Model) -> None:
        self._graph = np.fromfile(model.graph, np.uint8)
        self._local = threading.local()

    def _scan(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import cv2

        size = batch.shape[2], batch.shape[1]
        if not hasattr(self._local, "net"):
            # OpenCV 5 warns of a default of its own each time that it makes this detector.
            cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
            self._local.net = cv2.FaceDetectorYN.create(
                "onnx", self._graph, np.empty(0, np.uint8), size, self.propose_from
            )
        self._local.net.setInputSize(size)
        found = []
        for canvas in batch:
            rows = self._local.net.detect(cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1]
            found.append(np.empty((0, 15)) if rows is None else rows)
        rows = np.concatenate(found, dtype=np.float64)  # x, y, width, height, landmarks, score
        faces = np.column_stack(
            [rows[:, :2], rows[:, :2] + rows[:, 2:4], rows[:, 14], rows[:, 4:14]]
        )
        return np.repeat(np.arange(len(found)), [len(each) for each in found]), faces


def load_detector(model: Model, backend: Backend) -> Detector:
    if model.convention.layout == "yunet":
        return YuNetDetector(model)
    return DenseDetector(model, backend)

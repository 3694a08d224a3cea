"""Finds faces: a scan over a coarse pyramid, then a close look at each proposal.

The close look runs the same network on an upright crop of a fixed size. It weeds out false
alarms, and makes the landmarks independent of the photo's size and the head's tilt.

Faces are rows of 15 floats: the box [x1, y1, x2, y2], the score, then five landmarks. They go
with `owners`, the numbers of their pictures, in order.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from . import _kernels, geometry, kernels
from .backends import Backend
from .errors import CcffError
from .kernels import Album, Size
from .lanes import Array, Lane
from .models import Model

BOX, SCORE, POINTS = np.s_[..., :4], np.s_[..., 4], np.s_[..., 5:]
Found = tuple[np.ndarray, np.ndarray]  # owners, and faces
STRIDE = 8  # of the dense layout's grid
PYRAMID_RATIO = 4
TILE = 1024  # the largest canvas, which bounds memory when small faces are sought in a big photo
LOOKS = 3  # the most close looks that a face gets
LOOK_AGAIN_FROM = 0.3  # the score of the last look
KEEP_FROM = 0.7  # of the smallest wanted height: a box can be smaller than its face
DOUBTED_UP_TO = 3  # times the smallest wanted height
SAME_FACE = 0.6  # of the smaller of two boxes lies within the other
SAME_SIZE = 6  # a ratio of areas. Past it, a false proposal must not hide the faces within it


def landmarks_of(faces: np.ndarray) -> np.ndarray:
    return faces[POINTS].reshape(*faces.shape[:-1], 5, 2)


def sizes_of(faces: np.ndarray) -> np.ndarray:
    return faces[..., 2:4] - faces[..., :2]


def moved(faces: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """The faces (N, 15) carried through maps that do not mirror."""
    points = geometry.apply(maps, landmarks_of(faces)).reshape(-1, 10)
    return np.column_stack([geometry.turned_box(faces[BOX], maps), faces[SCORE], points])


def centres_of(faces: np.ndarray) -> np.ndarray:
    return (faces[..., :2] + faces[..., 2:4]) / 2


def overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, with broadcasting."""
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    return shared / (sizes_of(a).prod(-1) + sizes_of(b).prod(-1) - shared)


class Detector(ABC):
    smallest: int  # the face height that the network finds reliably, in its own pixels
    largest: int
    close_up: int  # the side of the close look's crop, of which the face fills half
    propose_from: float
    accept_from: float
    _norm: kernels.Normalization | None = None  # how `_scan` takes its batch

    def __init__(self, model: Model, backend: Backend) -> None:
        self.accept_from = model.convention.threshold or self.accept_from
        self._backend = backend

    @abstractmethod
    def _scan(self, batch: Array, lane: Lane) -> Found:
        """The candidates in a batch of canvases."""

    def __call__(self, album: Album, heights: np.ndarray) -> Found:
        """Each image's faces of about `heights` pixels and taller, by falling score."""
        owners, faces = self._propose(album, heights)
        batch, pending = self._backend.canvases((self.close_up,) * 2), np.arange(len(faces))
        for _ in range(LOOKS):
            before = faces[pending]
            for start in range(0, len(pending), batch):
                part = pending[start : start + batch]
                faces[part] = self._look_closely(album, owners[part], faces[part])
            pending = pending[_unsettled(before, faces[pending])]
        good = faces[SCORE] >= self.accept_from
        good &= sizes_of(faces).max(-1) >= KEEP_FROM * heights[owners]
        kept = _kernels.suppress(owners[good], faces[good], SAME_FACE, math.inf)
        kept = np.flatnonzero(good)[kept]
        return owners[kept], faces[kept]

    def _propose(self, album: Album, heights: np.ndarray) -> Found:
        alike = defaultdict(list)
        for n, key in enumerate(np.column_stack([album.sizes, heights]).tolist()):
            alike[tuple(key)].append(n)
        # Group every image's tiles by canvas size, so that they run as batches.
        groups = defaultdict(list)
        for (columns, rows, height), members in alike.items():
            for size, tile in self._tiles(int(columns), int(rows), height):
                groups[size].append(np.column_stack([members, np.tile(tile, (len(members), 1))]))

        owners, found = [], []
        for size, tables in groups.items():
            table, batch = np.concatenate(tables), self._backend.canvases(size)
            for start in range(0, len(table), batch):
                numbers, windows, steps = np.split(table[start : start + batch], [1, 5], 1)
                canvases = album.resize(
                    numbers[:, 0], windows, steps.repeat(2, 1), size, self._norm
                )
                index, faces = self._scan(canvases, album.lane)
                faces[BOX] = faces[BOX] * steps[index] + np.tile(windows[index, :2], 2)
                faces[POINTS] = faces[POINTS] * steps[index] + np.tile(windows[index, :2], 5)
                owners.append(numbers[index, 0].astype(int))
                found.append(faces)
        owner, faces = np.concatenate(owners), np.concatenate(found)
        sizes = sizes_of(faces).max(-1) / heights[owner]
        # The scan is unsure of small faces. Large proposals that it doubts are false, and dear.
        likely = (sizes < DOUBTED_UP_TO) | (faces[SCORE] >= 1.5 * self.propose_from)
        order = np.flatnonzero(likely & (sizes >= 0.9 * KEEP_FROM))
        order = order[owner[order].argsort(kind="stable")]
        owner, faces = owner[order], faces[order]
        best = _kernels.suppress(owner, faces, SAME_FACE, SAME_SIZE)
        return owner[best], _kernels.vote(owner[best], faces[best], owner, faces, 0.5)[0]

    def _tiles(self, columns: int, rows: int, height: float) -> Iterator[tuple[Size, list[float]]]:
        """The parts of each pyramid level: a canvas's size, then the part's window and step."""
        step = height / self.smallest
        while True:
            side, shared = int(TILE * step), int(1.5 * self.largest * step)
            for y in range(0, max(1, rows - shared), side - shared):
                for x in range(0, max(1, columns - shared), side - shared):
                    right, bottom = min(x + side, columns), min(y + side, rows)
                    size = _canvas((right - x) / step), _canvas((bottom - y) / step)
                    yield size, [x, y, right, bottom, step]
            # A face that fills the frame is somewhat taller than the frame's short side.
            if step * self.largest >= 1.4 * min(rows, columns):
                return
            step *= PYRAMID_RATIO

    def _look_closely(self, album: Album, owners: np.ndarray, faces: np.ndarray) -> np.ndarray:
        side, looks = self.close_up, np.arange(len(faces))
        turn = sizes_of(faces).max(-1) * 2 / side * np.exp(1j * geometry.tilt(landmarks_of(faces)))
        maps = geometry.from_turn(turn, centres_of(faces) @ [1, 1j] - turn * (side / 2) * (1 + 1j))
        seen = self._scan(album.align(owners, maps, (side, side), self._norm, fill=128), album.lane)

        central, faces = np.zeros_like(faces), faces.copy()
        central[BOX] = np.array([0.3, 0.25, 0.7, 0.75]) * side
        means, scores = _kernels.vote(looks, central, *seen, 0.3)
        confirmed = scores > 0
        faces[confirmed] = moved(means[confirmed], maps[confirmed])
        faces[SCORE] = scores
        return faces


def _unsettled(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Which faces were framed so badly that their close look needs repeating."""
    turn = np.cos(geometry.tilt(landmarks_of(after)) - geometry.tilt(landmarks_of(before)))
    return (after[SCORE] > LOOK_AGAIN_FROM) & (
        (turn < math.cos(0.25)) | (overlap(before, after) < 0.6)
    )


def _canvas(pixels: float) -> int:
    """Round a side up to one of few sizes: the runtime prepares each new shape once."""
    unit = 32 if pixels <= 512 else 64
    return math.ceil(pixels / unit) * unit


class DenseDetector(Detector):
    """A graph in the built-in detector's layout."""

    smallest, largest, close_up = 16, 68, 96
    propose_from, accept_from = 0.2, 0.6

    def __init__(self, model: Model, backend: Backend) -> None:
        super().__init__(model, backend)
        self._model, self._network, self._norm = model, backend.load(model), model.convention.norm

    def _scan(self, batch: Array, lane: Lane) -> Found:
        grid = next(iter(self._network(batch, lane).values()))
        shape = (len(batch), 15, *(side // STRIDE for side in batch.shape[2:]))
        if grid.shape != shape:
            raise CcffError(f"{self._model.graph} gave a grid of shape {grid.shape}, not {shape}")
        return kernels.gather(grid, math.log(self.propose_from / (1 - self.propose_from)), lane)


class YuNetDetector(Detector):
    """YuNet, as OpenCV runs it: on the CPU, whatever the back end."""

    smallest, largest, close_up = 24, 160, 160
    propose_from, accept_from = 0.4, 0.7

    def __init__(self, model: Model, backend: Backend) -> None:
        super().__init__(model, backend)
        self._graph = np.fromfile(model.graph, np.uint8)
        self._local = threading.local()

    def _scan(self, batch: Array, lane: Lane) -> Found:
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
        for canvas in lane.download(batch)[0]:
            rows = self._local.net.detect(cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1]
            found.append(np.empty((0, 15)) if rows is None else rows)
        rows = np.concatenate(found, dtype=np.float64)  # x, y, width, height, landmarks, score
        faces = np.column_stack(
            [rows[:, :2], rows[:, :2] + rows[:, 2:4], rows[:, 14], rows[:, 4:14]]
        )
        return np.repeat(np.arange(len(found)), [len(each) for each in found]), faces


def load_detector(model: Model, backend: Backend) -> Detector:
    if model.convention.layout == "yunet":
        return YuNetDetector(model, backend)
    return DenseDetector(model, backend)

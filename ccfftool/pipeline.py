"""The path of a photo: decode, detect, align, generate, embed.

Each worker thread takes a batch of photos the whole way, so its pixels stay in one core's cache.
The codecs, kernels and networks all release the GIL, so the workers' stages overlap each other
and the caller's writing.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from . import decoding, geometry, inputs, models, scheduling, stages
from .detection import BOX, SCORE, landmarks_of, load_detector, sizes_of
from .errors import PhotoError
from .inputs import Item, PathLike
from .results import Face, Result, Settings

Input = PathLike | np.ndarray
BackendName = Literal["auto", "cpu"]
T = TypeVar("T")

BATCH_PHOTOS, BATCH_FILE_BYTES, BATCH_PIXEL_BYTES, BATCH_FACES = 32, 4 << 20, 16 << 20, 8
# Decoded pixels that a face keeps, when a JPEG is decoded below full scale.
SCAN_HEIGHT, VIEW_HEIGHT = 20, 100


@dataclass
class _Photo:
    item: Item
    picture: decoding.Picture | None = None
    error: str | None = None
    faces: list[Face] = field(default_factory=list)


class Frontalizer:
    """Loads the models once, then frontalizes any number of photos."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        backend: BackendName = "auto",
        workers: int | None = None,
    ) -> None:
        from .backends.cpu import CpuBackend

        if backend not in get_args(BackendName):
            raise ValueError(f"backend must be one of {get_args(BackendName)}, not {backend!r}")
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be 1 or more, not {workers}")
        self.settings = settings or Settings()
        self.workers = workers or scheduling.cores()
        self.models = {
            role: models.find(role, getattr(self.settings, role)) for role in get_args(models.Role)
        }
        self._backend = CpuBackend(self.workers)
        self.backend = f"cpu (OpenVINO, {self._backend.precision})"
        with ThreadPoolExecutor(self.workers) as pool:  # compiling is most of the start-up
            generate = pool.submit(stages.Generator, self.models["generator"], self._backend)
            detect = pool.submit(load_detector, self.models["detector"], self._backend)
            embed = pool.submit(stages.Embedder, self.models["embedder"], self._backend)
        self._detect, self._generate, self._embed = (
            detect.result(),
            generate.result(),
            embed.result(),
        )

    def faces(self, photos: Input | Iterable[Input]) -> Iterator[Face]:
        """Every face, lazily and in order. Raises PhotoError at an input that cannot be read."""
        for result in self.results(photos):
            if result.error:
                raise PhotoError(f"{result.source}: {result.error}")
            yield from result.faces

    def results(self, photos: Input | Iterable[Input]) -> Iterator[Result]:
        """A result for each photo, lazily and in order. Inputs are files, folders or arrays."""
        return self.stream(_items(photos), lambda item, result: result)

    def stream(
        self, items: Iterable[Item], finish: Callable[[Item, Result], T]
    ) -> Generator[T, None, None]:
        """The results, each passed through `finish` while still on its worker thread."""

        def work(batch: list[Item]) -> list[T]:
            decoded = scheduling.batches(map(self._decode, batch), _pixel_weight)
            results = chain.from_iterable(map(self._process, decoded))
            return list(map(finish, batch, results))

        jobs = scheduling.batches(items, _item_weight)
        for finished in scheduling.ordered_map(work, jobs, self.workers):
            yield from finished

    def _decode(self, item: Item, shrink: float | None = None) -> _Photo:
        def may_shrink(long_side: int) -> float:
            return shrink or self.settings.face_height(long_side) / SCAN_HEIGHT

        if isinstance(item.content, OSError):
            return _Photo(item, error=f"cannot read it: {item.content.strerror}")
        try:
            if isinstance(item.content, np.ndarray):
                return _Photo(item, decoding.from_array(item.content))
            return _Photo(item, decoding.decode(item.content, may_shrink))
        except PhotoError as error:
            return _Photo(item, error=str(error))

    def _process(self, photos: list[_Photo]) -> list[Result]:
        readable = [(photo, photo.picture) for photo in photos if photo.picture]
        found = self._detect(
            [picture.pixels for _, picture in readable],
            [self.settings.face_height(p.long_side) / p.scale for _, p in readable],
        )
        queue = chain.from_iterable(
            self._choose(*pair, faces) for pair, faces in zip(readable, found, strict=True)
        )
        for batch in scheduling.batches(queue, lambda _: 1 / BATCH_FACES):
            self._frontalize(*zip(*batch, strict=True))
        return [Result(photo.item.source, tuple(photo.faces), photo.error) for photo in photos]

    def _choose(
        self, photo: _Photo, picture: decoding.Picture, faces: np.ndarray
    ) -> list[tuple[_Photo, decoding.Picture, np.ndarray]]:
        """The wanted faces, in source pixels, each with a picture sharp enough for its view."""
        if not len(faces):
            return []
        centres = (faces[:, :2] + faces[:, 2:4]) / 2
        match self.settings.faces:
            case "all":
                faces = faces[centres[:, 0].argsort()]
            case "largest":
                faces = faces[[sizes_of(faces).prod(1).argmax()]]
            case "central":
                middle = np.array(picture.pixels.shape[1::-1]) / 2
                faces = faces[[np.linalg.norm(centres - middle, axis=1).argmin()]]
        faces = faces * np.where(np.arange(15) == 4, 1, picture.scale)
        shrink = max(1, sizes_of(faces).max(1).min() / VIEW_HEIGHT)
        if picture.scale > 1.01 * shrink:
            sharper = self._decode(photo.item, shrink)
            if sharper.picture is None:
                photo.error = sharper.error
                return []
            picture = sharper.picture
        return [(photo, picture, face) for face in faces]

    def _frontalize(
        self,
        photos: tuple[_Photo, ...],
        pictures: tuple[decoding.Picture, ...],
        rows: tuple[np.ndarray, ...],
    ) -> None:
        found, images = np.array(rows, np.float32), [picture.pixels for picture in pictures]
        landmarks = landmarks_of(found) / [[[picture.scale]] for picture in pictures]
        views, poses = self._generate(images, landmarks)
        if poses is None:
            poses = self._builtin_generator(images, landmarks)[1]
            assert poses is not None
        in_view = np.broadcast_to(geometry.VIEW_LANDMARKS, landmarks.shape)
        vectors = self._embed([*images, *views], np.concatenate([landmarks, in_view]))
        sources, frontals = vectors[: len(images)], vectors[len(images) :]
        for photo, row, pose, view, vector, identity in zip(
            photos, found, poses.tolist(), views, sources, np.vecdot(sources, frontals), strict=True
        ):
            yaw, pitch, roll = pose
            photo.faces.append(
                Face(
                    photo.item.source,
                    len(photo.faces),
                    float(row[SCORE]),
                    row[BOX],
                    landmarks_of(row),
                    yaw,
                    pitch,
                    roll,
                    view,
                    vector,
                    min(float(identity), 1.0),
                )
            )

    @cached_property
    def _builtin_generator(self) -> stages.Generator:
        """Gives the pose when the chosen generator does not."""
        return stages.Generator(models.find("generator", "builtin"), self._backend)


def _items(photos: Input | Iterable[Input]) -> Iterator[Item]:
    one_image = isinstance(photos, np.ndarray) and photos.ndim in (2, 3)
    several: Any = [photos] if one_image or isinstance(photos, str | os.PathLike) else photos
    for number, photo in enumerate(several):
        if isinstance(photo, np.ndarray):
            # A copy, because the caller may refill its buffer before a worker reads it.
            yield Item(str(number), np.array(photo, order="C"), (photo.nbytes // 8, 0))
        else:
            yield from inputs.walk(inputs.as_text(Path(photo).as_posix()), Path(photo))


def _item_weight(item: Item) -> float:
    return max(1 / BATCH_PHOTOS, item.stamp[0] / BATCH_FILE_BYTES)


def _pixel_weight(photo: _Photo) -> float:
    return photo.picture.pixels.nbytes / BATCH_PIXEL_BYTES if photo.picture else 0

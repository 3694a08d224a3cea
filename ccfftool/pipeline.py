"""The path of a batch of photos: decode, detect, align, generate, embed.

One worker takes a batch the whole way. On a CPU its pixels stay in one core's cache, and on a GPU
they stay on the device between the upload and the download of the views.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import decoding, models, scheduling, stages
from .archives import Member
from .backends import Backend
from .decoding import Picture
from .detection import BOX, SCORE, centres_of, landmarks_of, load_detector, sizes_of
from .errors import cause_of
from .geometry import VIEW
from .inputs import Item
from .kernels import Album, Size
from .lanes import Lane
from .models import Model, Role
from .results import Face, Result, Settings
from .stages import Faces
from .video.frames import End, Frame
from .video.tracking import glimpse_of

# Decoded pixels that a face keeps, when a JPEG is decoded below full scale.
SCAN_HEIGHT, VIEW_HEIGHT = 20, 100


@dataclass(slots=True)
class Photo:
    item: Item
    picture: Picture | None = None
    error: str | None = None
    faces: list[Any] = field(default_factory=list)  # what was made of each
    glimpse: np.ndarray | None = None  # of a frame


@dataclass(frozen=True)
class Group:
    """Some faces. `faces` is in pixels of the pictures, and `rows` in those of their sources."""

    faces: Faces
    rows: np.ndarray  # float32 (N, 15), as in detection.py
    photos: list[Photo]
    pictures: list[Picture]


class Pipeline:
    def __init__(self, settings: Settings, chosen: dict[Role, Model], backend: Backend) -> None:
        self.settings, self.models, self.backend = settings, chosen, backend
        self._clock = threading.local()
        builtin, rater = models.find("generator", "builtin"), models.find("embedder", "builtin")
        # Compiling is most of the start-up.
        with ThreadPoolExecutor(scheduling.cores()) as pool:
            generators = {
                model: pool.submit(stages.Generator, model, backend)
                for model in {chosen["generator"], builtin}
            }
            detect = pool.submit(load_detector, chosen["detector"], backend)
            embedders = {
                model: pool.submit(stages.Embedder, model, backend)
                for model in {chosen["embedder"], rater}
            }
        self.detect, self.embed = detect.result(), embedders[chosen["embedder"]].result()
        self._builtin_embedder = embedders[
            rater
        ].result()  # for `quality`, when the chosen has none
        self.generate = generators[chosen["generator"]].result()
        # It knows a face's pose, shape and hidden parts, when the chosen generator does not.
        self.builtin_generator = generators[builtin].result()

    def __call__(self, items: list[Item]) -> list[Result]:
        return [
            Result(p.item.source, tuple(p.faces), p.error, *_moment(p.item), p.glimpse)
            for p in self.run(items, self._frontalize)
        ]

    def run(self, items: list[Item], describe: Callable[[Group], None]) -> list[Photo]:
        """Find the wanted faces, and have `describe` add to their photos' `faces`."""
        done: list[Photo] = []
        decoded = scheduling.batches(map(self._decode, items), self._weight)
        while True:
            with self.timed("decode"):
                photos = next(decoded, None)
            if photos is None:
                return done
            self._attempt([photo for photo in photos if photo.picture], describe)
            for photo in photos:
                photo.picture = None
            done += photos

    def _attempt(self, photos: list[Photo], describe: Callable[[Group], None]) -> None:
        """When a batch fails, try smaller ones, until the photo that is at fault is alone."""
        try:
            if photos:
                with self.backend.lane() as lane:
                    for group in self._locate(photos, lane):
                        describe(group)
            return
        # Any other error is the model's or the device's, and would be every photo's.
        except (MemoryError, ArithmeticError, ValueError) as error:
            shrunk = isinstance(error, MemoryError) and self.backend.shrink()
            if not shrunk and len(photos) == 1:
                photos[0].error, photos[0].faces = cause_of(error), []
                return
        for photo in photos:
            photo.faces.clear()
        self._attempt(photos[: len(photos) // 2], describe)
        self._attempt(photos[len(photos) // 2 :], describe)

    def _decode(self, item: Item, shrink: float | None = None) -> Photo:
        def may_shrink(size: Size) -> float:
            return shrink or self.settings.face_height(*size) / SCAN_HEIGHT

        content = item.content
        if isinstance(content, Exception):
            return Photo(item, error=cause_of(content))
        if isinstance(content, End):
            return Photo(item, error=content.error)
        try:
            if isinstance(content, Frame):
                pixels = content.pixels()
                return Photo(item, Picture(pixels), glimpse=glimpse_of(pixels))
            if isinstance(content, str | Member):
                return Photo(item, decoding.decode(content, may_shrink))
            return Photo(item, decoding.from_array(content))
        except Exception as error:
            return Photo(item, error=cause_of(error))

    def _locate(self, photos: list[Photo], lane: Lane) -> Iterator[Group]:
        """The wanted faces, each in a picture sharp enough for its view."""
        with self.timed("detect"):
            pictures = [photo.picture for photo in photos if photo.picture]
            album = Album(lane.upload("photos", [picture.pixels for picture in pictures]), lane)
            scales, sizes = np.array([picture.scale for picture in pictures]), album.sizes
            heights = [
                self.settings.face_height(*size) for size in (sizes * scales[:, None]).tolist()
            ]
            owners, rows = self._choose(*self.detect(album, heights / scales), sizes)
            rows = rows * np.where(np.arange(15) == 4, 1, scales[owners, None])

        shrinks = np.full(len(photos), np.inf)
        wanted = VIEW_HEIGHT * self.settings.size / VIEW.size[0]
        np.minimum.at(shrinks, owners, np.maximum(1, sizes_of(rows).max(1) / wanted))
        coarse = scales > 1.01 * shrinks
        yield from self._groups(
            album, owners[~coarse[owners]], rows[~coarse[owners]], photos, pictures
        )
        for n in np.flatnonzero(coarse):
            with self.timed("decode"):
                sharper = self._decode(photos[n].item, shrinks[n])
            photos[n].error = sharper.error
            if sharper.picture:
                album = Album(lane.upload("sharper", [sharper.picture.pixels]), lane)
                own = rows[owners == n]
                yield from self._groups(
                    album, np.zeros(len(own), int), own, [photos[n]], [sharper.picture]
                )

    def _choose(
        self, owners: np.ndarray, rows: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        match self.settings.faces:
            case "all":
                order = np.lexsort([centres_of(rows)[:, 0], owners])
                return owners[order], rows[order]
            case "largest":
                cost = -sizes_of(rows).prod(1)
            case "central":
                cost = np.linalg.norm(centres_of(rows) - sizes[owners] / 2, axis=1)
        owners, first = np.unique(owners[order := np.lexsort([cost, owners])], return_index=True)
        return owners, rows[order[first]]

    def _groups(
        self,
        album: Album,
        owners: np.ndarray,
        rows: np.ndarray,
        photos: list[Photo],
        pictures: list[Picture],
    ) -> Iterator[Group]:
        most = self.backend.limits.faces
        for start in range(0, len(rows), most):
            index = owners[start : start + most]
            part = rows[start : start + most].astype(np.float32)
            own = [pictures[n] for n in index.tolist()]
            landmarks = (
                landmarks_of(part) / np.array([picture.scale for picture in own])[:, None, None]
            )
            yield Group(
                Faces(album, index, landmarks), part, [photos[n] for n in index.tolist()], own
            )

    def _frontalize(self, group: Group) -> None:
        faces, rows, side, masked = group.faces, group.rows, self.settings.size, self.settings.masks
        with self.timed("generate"):
            wanted = ("pose", "source", *["blend"] * (masked or side != VIEW.size[0]))
            turned = self.generate(faces, wanted)
        with self.timed("embed"):
            (sources, frontals), quality = self.embed(faces, turned.framed)
            if quality is None:
                quality = self._builtin_embedder(faces).quality
        with self.timed("describe"):
            told = {"pose", "source"} <= turned.outputs.keys()
            seen = turned if told else self.builtin_generator(faces, ("pose", "source"))
            poses = (turned if "pose" in turned.outputs else seen).poses()
            sizes = faces.album.sizes[faces.owners]
            views: Any = turned.views
            masks: Any = None
            if masked or side != VIEW.size[0]:
                from . import detail  # OpenCV is slow to import

                views = views if side == VIEW.size[0] else detail.enlarged(turned, faces, side)
                masks = detail.masks(turned, seen, sizes, side) if masked else masks
            thumbnails: Any = None
            if any(isinstance(photo.item.content, Frame) for photo in group.photos):
                album, owners, landmarks = faces
                (thumbnails,) = album.lane.download(
                    album.align(owners, VIEW.maps(landmarks), VIEW.size)
                )
            identities = np.vecdot(sources, frontals).clip(-1, 1).tolist()
            scores, angles, qualities = (
                rows[SCORE].tolist(),
                poses.tolist(),
                [None] * len(rows) if quality is None else quality.tolist(),
            )
            boxes, landmarks = rows[BOX], landmarks_of(rows)
            invented = seen.invented(sizes).tolist()
            for n, photo in enumerate(group.photos):
                (yaw, pitch, roll), (frame, seconds) = angles[n], _moment(photo.item)
                face = Face(
                    source=photo.item.source,
                    face=len(photo.faces),
                    score=scores[n],
                    box=boxes[n],
                    landmarks=landmarks[n],
                    yaw=yaw,
                    pitch=pitch,
                    roll=roll,
                    view=views[n],
                    embedding=sources[n],
                    identity=identities[n],
                    invented=invented[n],
                    quality=qualities[n],
                    mask=masks[n] if masked else None,
                    frame=frame,
                    time=seconds,
                    thumbnail=None if frame is None else thumbnails[n].copy(),
                )
                photo.faces.append(face)

    def _weight(self, photo: Photo) -> float:
        return photo.picture.pixels.nbytes / self.backend.limits.pixel_bytes if photo.picture else 0

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = vars(self._clock)
        seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - started

    def take_seconds(self) -> dict[str, float]:
        """This thread's time in each stage, since it last asked."""
        seconds = dict(vars(self._clock))
        vars(self._clock).clear()
        return seconds


def _moment(item: Item) -> tuple[int | None, float | None]:
    return (
        (item.content.number, item.content.time)
        if isinstance(item.content, Frame)
        else (None, None)
    )

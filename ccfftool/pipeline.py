"""The path of a batch of photos: decode, detect, align, generate, embed.

One worker takes a batch the whole way. On a CPU its pixels stay in one core's cache, and on a GPU
they stay on the device between the upload and the download of the views.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import numpy as np

from . import scheduling
from .backends import Backend
from .backends.choice import FASTEST_FIRST, BackendName, obstacle, old_driver, open_backend
from .errors import CcffError, Unsupported, cause_of
from .media import decoding
from .media.archives import Member
from .media.decoding import Picture
from .media.frames import End, Frame, Scan
from .media.inputs import Item
from .models import cards
from .models.cards import Model, Role
from .ops.detections import Detections
from .ops.framings import FRAMINGS
from .ops.geometry import VIEW
from .ops.kernels import ImageBatch, Size
from .ops.streams import Stream
from .results import NONE, Face, Result, Settings
from .stages.detect import load_detector
from .stages.embed import Embedder
from .stages.faces import FaceBatch
from .stages.generate import Generator, GeneratorOutput
from .stages.track import glimpse_of

# Decoded pixels that a face keeps, when a JPEG is decoded below full scale.
SCAN_HEIGHT, VIEW_HEIGHT = 20, 100
GEOMETRY = ("pose", "source", "painted")  # what to ask a generator for, before `geometry_of`
log = logging.getLogger("ccfftool")


@dataclass(slots=True)
class Outcome[T]:
    """What became of one photo or frame."""

    item: Item
    picture: Picture | None = None  # only while its batch is worked on
    error: str | None = None
    faces: list[T] = field(default_factory=list)
    glimpse: np.ndarray | None = None  # of a frame


@dataclass(frozen=True)
class Located:
    """A batch of faces that were found. Each field has an entry for each face."""

    faces: FaceBatch  # in pixels of the pictures
    detections: Detections  # float32, in pixels of the sources
    numbers: list[int]  # within its picture
    items: list[Item]
    pictures: list[Picture]
    steady: FaceBatch  # the same faces, as they are aligned for their views. A video's differ


class _Found(NamedTuple):
    """In pixels of the sources, in the order of their images."""

    image_index: np.ndarray
    detections: Detections
    steady: np.ndarray  # (N, 5, 2)

    def part(self, which: np.ndarray | slice) -> "_Found":
        return _Found(self.image_index[which], self.detections[which], self.steady[which])


type Describe[T] = Callable[[Located], Sequence[T]]  # makes one thing of each face


class FaceGeometry(NamedTuple):
    poses: np.ndarray  # (N, 3): yaw, pitch and roll
    visibility: GeneratorOutput  # it has `source`


class Pipeline:
    def __init__(self, settings: Settings, chosen: dict[Role, Model], backend: Backend) -> None:
        self.settings, self.models, self.backend = settings, chosen, backend
        self._clock, self._framing = threading.local(), FRAMINGS[settings.template]
        self._sharp_height = VIEW_HEIGHT * max(1, self._framing.zoom(settings.size))
        generator, embedder = cards.find("generator", "builtin"), cards.find("embedder", "builtin")
        # Compiling is most of the start-up.
        with ThreadPoolExecutor(scheduling.cores()) as pool:
            generators = {
                m: pool.submit(Generator, m, backend) for m in {chosen["generator"], generator}
            }
            detect = pool.submit(load_detector, chosen["detector"], backend)
            embedders = {
                m: pool.submit(Embedder, m, backend) for m in {chosen["embedder"], embedder}
            }
        self.detect = detect.result()
        self.generate = generators[chosen["generator"]].result()
        self.embed = embedders[chosen["embedder"]].result()
        # These give a face's pose, shape, hidden parts and quality, when the chosen models do not.
        self.builtin_generator = generators[generator].result()
        self._builtin_embedder = embedders[embedder].result()

    @classmethod
    def open(
        cls, settings: Settings, backend: BackendName, workers: int, devices: Sequence[int] | None
    ) -> "Pipeline":
        """On the named back end, or for `auto`, on the fastest that can run these models."""
        chosen = {role: cards.find(role, getattr(settings, role)) for role in get_args(Role)}

        def on(name: str) -> Pipeline:
            try:
                opened = open_backend(name, workers, tuple(devices or [0]))
                log.info("Back end: %s, workers: %d", opened.name, workers)
                return cls(settings, chosen, opened)
            except (MemoryError, RuntimeError) as error:  # the kernels and torch raise the second
                raise Unsupported(f"the {name} back end cannot start: {error}") from error

        if backend != "auto":
            return on(backend)
        *faster, last = (name for name in FASTEST_FIRST if not (devices and name == "cpu"))
        if not devices and (cause := old_driver()):
            log.warning("Passing over the GPU: %s", cause)
        for name in faster:
            try:
                if not obstacle(name):
                    return on(name)
            except CcffError as error:
                log.warning("Passing over %s: %s", name, error)
        return on(last)

    def digests(self) -> dict[str, str]:
        return {role: model.digest() for role, model in self.models.items()}

    def __call__(self, items: list[Item]) -> list[Result]:
        results = []
        for outcome in self.run(items, self._frontalize):
            frame = _frame_of(outcome.item)
            # A video's faces are all tracked before any is left out.
            kept = [face for face in outcome.faces if frame or self.settings.keeps(face)]
            results.append(
                Result(
                    source=outcome.item.source,
                    faces=tuple(kept),
                    error=outcome.error,
                    frame=frame.number if frame else None,
                    time=frame.time if frame else None,
                    glimpse=outcome.glimpse,
                    left_out=len(outcome.faces) - len(kept),
                )
            )
        return results

    def scan(self, items: list[Item]) -> list[Item]:
        """Find a batch of frames' faces, and do no more."""

        def describe(located: Located) -> list[tuple[Picture, Detections]]:
            return list(zip(located.pictures, located.detections, strict=True))

        scanned = []
        for outcome in self.run(items, describe):
            item, faces = outcome.item, outcome.faces
            if frame := _frame_of(item):
                scan = Scan(
                    pixels=faces[0][0].pixels if faces else None,
                    glimpse=outcome.glimpse,
                    faces=Detections.joined(face for _, face in faces),
                    error=outcome.error,
                )
                item = item._replace(content=frame._replace(decoded=None, scan=scan))
            scanned.append(item)
        return scanned

    def run[T](self, items: list[Item], describe: Describe[T]) -> list[Outcome[T]]:
        """Find the wanted faces, and keep what `describe` makes of each."""
        done: list[Outcome[T]] = []
        decoded: Iterator[list[Outcome[T]]] = scheduling.batches(
            map(self._decode, items), self._weight
        )
        while True:
            with self.timed("decode"):
                photos = next(decoded, None)
            if photos is None:
                return done
            self._attempt([photo for photo in photos if photo.picture], describe)
            for photo in photos:
                photo.picture = None
            done += photos

    def _attempt[T](self, photos: list[Outcome[T]], describe: Describe[T]) -> None:
        """When a batch fails, try smaller ones, until the photo that is at fault is alone."""
        if not photos:
            return
        try:
            with self.backend.stream() as stream:
                for owners, located in self._locate(photos, stream):
                    for photo, face in zip(owners, describe(located), strict=True):
                        photo.faces.append(face)
            return
        # Any other error is the model's or the device's, and would be every photo's.
        except (MemoryError, ArithmeticError, ValueError) as error:
            for photo in photos:
                photo.faces.clear()
            shrunk = isinstance(error, MemoryError) and self.backend.shrink()
            if not shrunk and len(photos) == 1:
                photos[0].error = cause_of(error)
                return
        self._attempt(photos[: len(photos) // 2], describe)
        self._attempt(photos[len(photos) // 2 :], describe)

    def _decode[T](self, item: Item, shrink: float | None = None) -> Outcome[T]:
        def may_shrink(size: Size) -> float:
            if item.boxes is None and self.settings.detector != NONE:
                return shrink or self.settings.face_height(*size) / SCAN_HEIGHT
            # A box may be twice as large as its face.
            sides = size if item.boxes is None else item.boxes[:, 2:] - item.boxes[:, :2]
            return shrink or np.min(sides) / 2 / self._sharp_height

        content = item.content
        if isinstance(content, Exception):
            return Outcome(item, error=cause_of(content))
        if isinstance(content, End):
            return Outcome(item, error=content.error)
        if item.boxes is not None and not len(item.boxes):
            return Outcome(item)
        if isinstance(content, Frame) and (scan := content.scan):
            picture = None if scan.pixels is None else Picture(scan.pixels)
            return Outcome(item, picture, error=scan.error, glimpse=scan.glimpse)
        try:
            if isinstance(content, Frame):
                pixels = content.pixels()
                return Outcome(item, Picture(pixels), glimpse=glimpse_of(pixels))
            if isinstance(content, str | Member):
                return Outcome(item, decoding.decode(content, may_shrink))
            return Outcome(item, decoding.from_array(content))
        except Exception as error:
            return Outcome(item, error=cause_of(error))

    def _locate[T](
        self, photos: list[Outcome[T]], stream: Stream
    ) -> Iterator[tuple[list[Outcome[T]], Located]]:
        """The wanted faces with their photos, each in a picture sharp enough for its view."""
        with self.timed("detect"):
            pictures = [photo.picture for photo in photos if photo.picture]
            images = ImageBatch(stream.upload("photos", [p.pixels for p in pictures]), stream)
            scales = np.array([picture.scale for picture in pictures])
            found = self._find([photo.item for photo in photos], images, scales)

        shrinks = np.full(len(photos), np.inf)
        allowed = np.maximum(1, found.detections.sizes.max(1) / self._sharp_height)
        np.minimum.at(shrinks, found.image_index, allowed)
        coarse = scales > 1.01 * shrinks
        yield from self._batched(images, found.part(~coarse[found.image_index]), photos, pictures)
        for n in np.flatnonzero(coarse):
            with self.timed("decode"):
                sharper: Outcome[T] = self._decode(photos[n].item, shrinks[n])
            photos[n].error = sharper.error
            if picture := sharper.picture:
                images = ImageBatch(stream.upload("sharper", [picture.pixels]), stream)
                own = found.part(found.image_index == n)
                own = own._replace(image_index=np.zeros_like(own.image_index))
                yield from self._batched(images, own, [photos[n]], [picture])

    def _find(self, items: list[Item], images: ImageBatch, scales: np.ndarray) -> _Found:
        """The faces that a scan found, that the user gave, or else that the detector finds."""
        sizes = images.sizes * scales[:, None]
        if scans := [frame.scan for frame in map(_frame_of, items) if frame and frame.scan]:
            return _Found(
                np.repeat(np.arange(len(scans)), [len(scan.faces) for scan in scans]),
                Detections.joined(scan.faces for scan in scans),
                np.concatenate([scan.steady for scan in scans if scan.steady is not None]),
            )
        if self.settings.detector == NONE:
            given = [np.array([[0, 0, *size]]) for size in sizes]
        else:
            given = [item.boxes for item in items if item.boxes is not None]
        if given:
            image_index = np.repeat(np.arange(len(given)), [len(boxes) for boxes in given])
            boxes = np.concatenate(given)
            found = self.detect.within(images, image_index, boxes / scales[image_index, None])
            found = found.scaled(scales[image_index])
            found.boxes[:] = boxes
        else:
            heights = [self.settings.face_height(*size) for size in sizes.tolist()]
            image_index, found = self.detect(images, heights / scales)
            order = np.lexsort([found.centres[:, 0], image_index])
            image_index, found = image_index[order], found[order].scaled(scales[image_index[order]])
        image_index, found = self._choose(image_index, found.astype(np.float32), sizes)
        return _Found(image_index, found, found.landmarks)

    def _choose(
        self, image_index: np.ndarray, found: Detections, sizes: np.ndarray
    ) -> tuple[np.ndarray, Detections]:
        match self.settings.faces:
            case "all":
                return image_index, found
            case "largest":
                cost = -found.sizes.prod(1)
            case "central":
                cost = np.linalg.norm(found.centres - sizes[image_index] / 2, axis=1)
        order = np.lexsort([cost, image_index])
        image_index, first = np.unique(image_index[order], return_index=True)
        return image_index, found[order[first]]

    def _batched[T](
        self, images: ImageBatch, found: _Found, photos: list[Outcome[T]], pictures: list[Picture]
    ) -> Iterator[tuple[list[Outcome[T]], Located]]:
        count, most = len(found.image_index), self.backend.limits.faces
        numbers = np.arange(count) - found.image_index.searchsorted(found.image_index)
        # Large views come in smaller batches.
        most = max(1, min(most, most * 2 * VIEW.size[0] ** 2 // self.settings.size**2))
        for part in (slice(start, start + most) for start in range(0, count, most)):
            index, detections, steady = found.part(part)
            owners = [photos[n] for n in index.tolist()]
            shown = [pictures[n] for n in index.tolist()]
            scales = np.array([picture.scale for picture in shown])[:, None, None]
            located = Located(
                faces=FaceBatch(images, index, detections.landmarks / scales),
                detections=detections,
                numbers=numbers[part].tolist(),
                items=[photo.item for photo in owners],
                pictures=shown,
                steady=FaceBatch(images, index, steady / scales),
            )
            yield owners, located

    def _frontalize(self, located: Located) -> list[Face]:
        faces, steady, settings = located.faces, located.steady, self.settings
        turned = settings.generator != NONE
        as_generated = (settings.template, settings.size, settings.masks) == ("view", 128, False)
        further = [] if as_generated else ["blend"]
        if turned and settings.template != "view":
            further.append("canvas")
        with self.timed("generate"):
            generated = self.generate(steady, (*GEOMETRY, *further))
        with self.timed("embed"):
            vectors, quality = self.embed(faces, generated.framed) if turned else self.embed(faces)
            sources, frontals = vectors[0], vectors[-1]
            if quality is None:
                quality = self._builtin_embedder(faces).quality
            assert quality is not None
        with self.timed("describe"):
            poses, visibility = self.geometry_of(steady, generated)
            sizes = faces.images.sizes[faces.image_index]
            views, masks = list(generated.views), list[np.ndarray]()
            if not (turned and as_generated):
                from .stages import frame as framing  # OpenCV is slow to import

                wanted = self._framing, settings.size
                if turned:
                    masked = visibility if settings.masks else None
                    views, masks = framing.frontalized(generated, steady, poses, *wanted, masked)
                else:
                    views, masks = framing.cropped(steady, *wanted, settings.masks)
            frames = [_frame_of(item) for item in located.items]
            thumbnails = faces.crops(VIEW) if any(frames) else np.empty(0)
            boxes, landmarks = located.detections.boxes, located.detections.landmarks
            scores, invented = (
                located.detections.scores.tolist(),
                visibility.invented(sizes).tolist(),
            )
            identities = np.vecdot(sources, frontals).clip(-1, 1).tolist()
            qualities = quality.tolist()
            yaws, pitches, rolls = poses.T.tolist()
            return [
                Face(
                    source=item.source,
                    face=located.numbers[n],
                    score=scores[n],
                    box=boxes[n],
                    landmarks=landmarks[n],
                    yaw=yaws[n],
                    pitch=pitches[n],
                    roll=rolls[n],
                    view=views[n],
                    embedding=sources[n],
                    identity=identities[n],
                    invented=invented[n],
                    quality=qualities[n],
                    mask=masks[n] if masks else None,
                    frame=frame.number if frame else None,
                    time=frame.time if frame else None,
                    thumbnail=thumbnails[n].copy() if frame else None,
                )
                for n, (item, frame) in enumerate(zip(located.items, frames, strict=True))
            ]

    def geometry_of(self, faces: FaceBatch, generated: GeneratorOutput) -> FaceGeometry:
        """From the chosen generator's outputs, or where it has none, the built-in generator's."""
        complete = generated.outputs.keys() >= {"pose", "source"}
        visibility = generated if complete else self.builtin_generator(faces, GEOMETRY)
        posed = generated if "pose" in generated.outputs else visibility
        return FaceGeometry(posed.poses(), visibility)

    def _weight[T](self, photo: Outcome[T]) -> float:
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


def _frame_of(item: Item) -> Frame | None:
    return item.content if isinstance(item.content, Frame) else None

"""The Python API: chooses a back end, and spreads batches of photos over the workers."""

import io
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from PIL import Image

from . import decoding, inputs, models, scheduling
from .archives import ARCHIVES
from .backends.choice import FASTEST_FIRST, BackendName, obstacle, open_backend
from .crew import Crew
from .errors import PhotoError, Unsupported
from .inputs import PHOTOS, VIDEOS, Item, PathLike, Walker
from .pipeline import Pipeline
from .results import Face, Result, Settings
from .video.frames import End, Frame, unrolled
from .video.tracking import Tracker

Input = PathLike | np.ndarray | Image.Image | Any  # or any array with __cuda_array_interface__
T = TypeVar("T")
EVERYTHING = Walker((*PHOTOS, *VIDEOS, *ARCHIVES))
log = logging.getLogger("ccfftool")


class Frontalizer:
    """Loads the models once, then frontalizes any number of photos."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        backend: BackendName = "auto",
        workers: int | None = None,
        devices: Sequence[int] | None = None,
    ) -> None:
        if backend not in get_args(BackendName):
            raise ValueError(f"backend must be one of {get_args(BackendName)}, not {backend!r}")
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be 1 or more, not {workers}")
        if devices is not None and (backend == "cpu" or min(devices, default=-1) < 0):
            raise ValueError("devices lists GPUs, from 0, and is not for the cpu back end")
        self.settings = settings or Settings()
        self.workers = workers or scheduling.cores()
        self.models = {
            role: models.find(role, getattr(self.settings, role)) for role in get_args(models.Role)
        }
        names = [backend]
        if backend == "auto":
            allowed = [name for name in FASTEST_FIRST if not (devices and name == "cpu")]
            usable = (name for name in allowed[:-1] if not obstacle(name))
            names = chain(usable, allowed[-1:])  # type: ignore[assignment]
        for name in names:
            try:
                opened = open_backend(name, self.workers, tuple(devices or [0]))
                log.info("Back end: %s, workers: %d", opened.name, self.workers)
                self.pipeline = Pipeline(self.settings, self.models, opened)
                break
            except Unsupported as error:
                if backend != "auto" or name == allowed[-1]:
                    raise
                log.warning("Passing over %s: %s", name, error)
        if self.settings.embedder != "builtin":
            self.pipeline.embed.check()
        self.backend = self.pipeline.backend.name
        self.crew: Any = Crew(self.pipeline, self.workers)  # or a cluster.Cluster

    def digests(self) -> dict[str, str]:
        return {role: model.digest() for role, model in self.models.items()}

    def faces(self, photos: Input | Iterable[Input]) -> Iterator[Face]:
        """Every face, lazily and in order. Raises PhotoError at an input that cannot be read."""
        for result in self.results(photos):
            if result.error:
                raise PhotoError(f"{result.source}: {result.error}")
            yield from result.faces

    def results(self, photos: Input | Iterable[Input]) -> Iterator[Result]:
        """A result for each photo or frame, lazily and in order.

        Inputs are files, folders, arrays or PIL images. A video ends with a result that has no
        frame, if there is an error or a track's best face left to give.
        """
        tracker, items = Tracker(), unrolled(self._items(photos), self.settings.every, {})
        for result, in_video in chain.from_iterable(self.stream(items, _results)):
            if in_video:
                tracker, result = tracker.after(result, self.settings.best_per_track)
            if not in_video or result.frame is not None or result.faces or result.error:
                yield result

    def stream(
        self, items: Iterable[Item], work: Callable[[Pipeline, list[Item]], T], here: bool = False
    ) -> Generator[T, None, None]:
        """What `work` makes of each batch, in order. Unless `here`, a helper may run it."""
        backend = self.pipeline.backend

        def weight(item: Item) -> float:
            size = item.stamp[0]
            if isinstance(frame := item.content, Frame):
                size = 3 * frame.decoded.width * frame.decoded.height
            return max(1 / backend.limits.photos, size / backend.limits.pixel_bytes)

        def do(job: tuple[int, list[Item]]) -> T:
            return work(self.pipeline, job[1]) if here else self.crew.do(work, *job)

        jobs = enumerate(scheduling.batches(items, weight))
        return scheduling.ordered_map(do, jobs, self.crew.size, backend.undisturbed)

    def _items(self, photos: Input | Iterable[Input]) -> Iterator[Item]:
        if hasattr(photos, "__cuda_array_interface__"):
            array = self._pixels(photos)
            several: Any = array.unstacked() if len(getattr(array, "shape", ())) == 4 else [array]
            yield from (Item(str(number), image) for number, image in enumerate(several))
            return
        one_image = isinstance(photos, np.ndarray) and photos.ndim in (2, 3)
        single = isinstance(photos, str | bytes | bytearray | os.PathLike | io.IOBase)
        several = [photos] if one_image or single or not isinstance(photos, Iterable) else photos
        for number, photo in enumerate(several):
            if isinstance(photo, str | os.PathLike):
                path = Path(photo)
                yield from EVERYTHING.given(inputs.as_text(path.as_posix()), path.absolute())
            elif isinstance(pixels := self._pixels(photo), np.ndarray):
                yield Item(str(number), pixels, (pixels.nbytes // 2, 0))
            else:
                yield Item(str(number), pixels)

    def _pixels(self, photo: object) -> Any:
        """An array, or the error for its result."""
        try:
            if isinstance(photo, np.ndarray):
                # A copy, because the caller may refill its buffer before a worker reads it.
                return np.array(photo, order="C")
            if isinstance(photo, Image.Image):
                return decoding.from_image(photo)
            if hasattr(photo, "__cuda_array_interface__"):
                return self.pipeline.backend.adopt(photo)
        except (PhotoError, MemoryError) as error:
            return error
        kind = type(photo).__name__
        return PhotoError(f"an input must be a path, an RGB array or a PIL image, not {kind}")


def _results(pipeline: Pipeline, items: list[Item]) -> list[tuple[Result, bool]]:
    return list(
        zip(pipeline(items), [isinstance(item.content, Frame | End) for item in items], strict=True)
    )

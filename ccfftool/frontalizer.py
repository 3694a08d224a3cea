"""The Python API: chooses a back end, and spreads batches of photos over the workers."""

import io
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image

from . import batching, scheduling
from .backends.choice import BackendName
from .errors import PhotoError, needs
from .files import PathLike
from .media import decoding, inputs
from .media.archives import ARCHIVES
from .media.boxes import Boxes
from .media.frames import in_video, unrolled
from .media.inputs import PHOTOS, VIDEOS, Item, Walker
from .pipeline import Pipeline
from .results import Face, Result, Settings
from .stages.track import Tracker
from .workers import LocalPool, WorkerPool

Input = PathLike | np.ndarray | Image.Image | Any  # or any array with __cuda_array_interface__
EVERYTHING = Walker((*PHOTOS, *VIDEOS, *ARCHIVES))


class Frontalizer:
    """Loads the models once, then frontalizes any number of photos."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        backend: BackendName = "auto",
        workers: int | None = None,
        devices: Sequence[int] | None = None,
        ray: bool = False,
    ) -> None:
        if backend not in get_args(BackendName):
            raise ValueError(f"backend must be one of {get_args(BackendName)}, not {backend!r}")
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be 1 or more, not {workers}")
        if devices is not None and (backend == "cpu" or min(devices, default=-1) < 0):
            raise ValueError("devices lists GPUs, from 0, and is not for the cpu back end")
        if devices is not None and ray:
            raise ValueError("devices is not for Ray, which gives each worker its GPU")
        self.settings = settings or Settings()
        self._boxes = None if self.settings.boxes is None else Boxes(self.settings.boxes)
        self.workers = workers or scheduling.cores()
        self.pipeline = Pipeline.open(
            self.settings, "cpu" if ray else backend, self.workers, devices
        )
        self.models, self.backend = self.pipeline.models, self.pipeline.backend.name
        if self.settings.embedder != "builtin":
            self.pipeline.embed.check()
        self.pool: WorkerPool
        if ray:
            with needs("ray"):
                from .cluster import RayPool

            self.pool = RayPool(self.pipeline, backend, workers)
        else:
            self.pool = LocalPool(self.pipeline, self.workers)

    def digests(self) -> dict[str, str]:
        return self.pipeline.digests()

    def boxes_digest(self) -> str | None:
        return self._boxes.digest if self._boxes else None

    def with_boxes(self, items: Iterable[Item], all_wanted: bool = False) -> Iterable[Item]:
        return self._boxes.attached(items, all_wanted) if self._boxes else items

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
        tracker = Tracker()
        items = unrolled(self.with_boxes(self._items(photos)), self.settings.every, {})
        for result, filmed in chain.from_iterable(self.map_batches(items, _results)):
            if filmed:
                tracker, result = tracker.after(result, self.settings)
            if not filmed or result.frame is not None or result.status != "no_face":
                yield result
            if result.frame is None:
                tracker = Tracker()

    def map_batches[T](
        self, items: Iterable[Item], work: Callable[[Pipeline, list[Item]], T], here: bool = False
    ) -> Generator[T, None, None]:
        """What `work` makes of each batch, in order. Unless `here`, a helper may run it."""
        threads = ThreadPoolExecutor(self.pool.size, "ccfftool")

        def mapped(do: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
            waiting = self.pipeline.backend.undisturbed
            return scheduling.ordered_map(do, jobs, self.pool.size, waiting, threads)

        def do(job: tuple[int, list[Item]]) -> T:
            return work(self.pipeline, job[1]) if here else self.pool.do(work, *job)

        try:
            yield from mapped(do, enumerate(batching.batches(self.pipeline, items, mapped)))
        finally:
            threads.shutdown(cancel_futures=True)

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
    return list(zip(pipeline(items), map(in_video, items), strict=True))

"""A Ray cluster's workers, each with its own pipeline, in the place of local helpers."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

from . import batching, scheduling
from .backends.choice import BackendName
from .errors import CcffError
from .media.frames import End, unrolled
from .media.inputs import Item
from .pipeline import Pipeline
from .results import Settings
from .stages.steady import LEAD_IN
from .workers import can_travel

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

PER_GPU, RETRIES = 8, 3
FIRST_SECONDS, REST_SECONDS = 120, 15  # the waits for one worker to start, and then for the others
log = logging.getLogger("ccfftool")


class Worker:
    def __init__(self, settings: Settings, backend: BackendName, digests: dict[str, str]) -> None:
        self._opening = settings, backend, digests
        self._pipeline: Pipeline | None = None
        self._video: tuple[Item, int] | None = None  # the one that is open, and its next frame
        self._batches: Iterator[list[Item]] = iter(())

    def ready(self) -> None:
        """Returns once the cluster has found this worker a place."""

    def do[T](self, work: Callable[[Pipeline, list[Item]], T], items: list[Item]) -> T:
        with (pipeline := self._opened()).backend.undisturbed():
            return work(pipeline, items)

    def go_on[T](
        self, work: Callable[[Pipeline, list[Item]], T], video: Item, start: int
    ) -> tuple[T, int | None]:
        """Work on a video's batch from frame `start`. Also gives the next start, if any."""
        pipeline = self._opened()
        if self._video != (video, start):
            frames = unrolled([video], pipeline.settings.every, {video.source: start}, LEAD_IN)
            self._batches = batching.batches(pipeline, frames)
        self._video = None
        with pipeline.backend.undisturbed():
            batch = next(self._batches)
            done = work(pipeline, batch)
        if isinstance(last := batch[-1].content, End):
            return done, None
        self._video = video, last.number + 1
        return done, last.number + 1

    def _opened(self) -> Pipeline:
        if self._pipeline is None:
            settings, backend, digests = self._opening
            pipeline = Pipeline.open(settings, backend, workers=1, devices=None)
            if pipeline.digests() != digests:
                raise CcffError("a Ray worker has other models than this machine")
            self._pipeline = pipeline
        return self._pipeline


class RayPool:
    takes_videos = True

    def __init__(self, pipeline: Pipeline, backend: BackendName, most: int | None) -> None:
        try:
            ray.init(
                os.environ.get("RAY_ADDRESS", "auto"),
                ignore_reinit_error=True,
                logging_level=logging.ERROR,
            )
        except ConnectionError as error:
            raise CcffError("no Ray cluster was found: start one, or set RAY_ADDRESS") from error
        held = ray.cluster_resources()
        gpus = 0 if backend == "cpu" else int(held.get("GPU", 0))
        self.size = min(int(held.get("CPU", 0)), gpus * PER_GPU or 2**31, most or 2**31)
        if not self.size:
            raise CcffError("the Ray cluster has no CPUs")
        # A batch that is tried again only leaves drafts, so a worker may die at any point.
        kind = ray.remote(
            num_cpus=1, num_gpus=bool(gpus) / PER_GPU, max_restarts=-1, max_task_retries=RETRIES
        )(Worker)
        self._pipeline = pipeline
        self._idle: SimpleQueue[Any] = SimpleQueue()
        opening = pipeline.settings.anchored(), backend, pipeline.digests()
        starting = [self._start(kind.remote(*opening)) for _ in range(self.size)]
        if not ray.wait(starting, num_returns=1, timeout=FIRST_SECONDS)[0]:
            raise CcffError(
                f"the Ray cluster placed no worker in {FIRST_SECONDS} s: other jobs hold its CPUs"
            )
        started, _ = ray.wait(starting, num_returns=self.size, timeout=REST_SECONDS)
        if len(started) == self.size:
            log.info("Ray workers: %d", self.size)
        else:
            log.warning(
                "Ray workers: %d of %d. The others will join if the cluster finds room",
                len(started),
                self.size,
            )

    def _start(self, worker: Any) -> Any:
        """A worker is given batches only once it has a place."""
        ready = worker.ready.remote()
        ready.future().add_done_callback(lambda _: self._idle.put(worker))
        return ready

    def do[T](self, work: Callable[[Pipeline, list[Item]], T], number: int, items: list[Item]) -> T:
        if not can_travel(items):
            return work(self._pipeline, items)
        worker = self._idle.get()
        try:
            return _result(worker.do.remote(work, items))
        finally:
            self._idle.put(worker)

    def videos[T](
        self,
        work: Callable[[Pipeline, list[Item]], T],
        items: list[Item],
        starts: Mapping[str, int],
    ) -> Generator[T, None, None] | None:
        # A worker gives its video one core, and this machine would give it all of them.
        if len(items) < min(self.size, scheduling.cores()):
            return None
        return self._spread(work, deque(items), starts)

    def _spread[T](
        self,
        work: Callable[[Pipeline, list[Item]], T],
        left: deque[Item],
        starts: Mapping[str, int],
    ) -> Generator[T, None, None]:
        """Each worker keeps one video open. Each video's batches come in order."""
        running: dict[Any, tuple[Any, Item]] = {}

        def ask(worker: Any, video: Item, start: int) -> None:
            running[worker.go_on.remote(work, video, start)] = worker, video

        try:
            while left or running:
                while left and not (running and self._idle.empty()):
                    ask(self._idle.get(), video := left.popleft(), starts.get(video.source, 0))
                (ready,), _ = ray.wait(list(running))
                done, start = _result(ready)
                worker, video = running.pop(ready)
                if start is None:
                    self._idle.put(worker)
                else:
                    ask(worker, video, start)
                yield done
        finally:
            for worker, _ in running.values():
                self._idle.put(worker)


def _result(task: Any) -> Any:
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise CcffError(f"a Ray worker failed: {error}. The same command resumes") from error

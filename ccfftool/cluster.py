"""A Ray cluster's workers, each with its own pipeline, in the place of local helpers."""

import logging
import os
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from .backends.choice import BackendName
from .errors import CcffError
from .media.inputs import Item
from .pipeline import Pipeline
from .results import Settings
from .workers import can_travel

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

T = TypeVar("T")
PER_GPU, RETRIES = 8, 3
FIRST_SECONDS, REST_SECONDS = 120, 15  # the waits for one worker to start, and then for the others
log = logging.getLogger("ccfftool")


class Worker:
    def __init__(self, settings: Settings, backend: BackendName, digests: dict[str, str]) -> None:
        self._opening = settings, backend, digests
        self._pipeline: Pipeline | None = None

    def ready(self) -> None:
        """Returns once the cluster has found this worker a place."""

    def do(self, work: Callable[[Pipeline, list[Item]], T], items: list[Item]) -> T:
        if self._pipeline is None:
            settings, backend, digests = self._opening
            pipeline = Pipeline.open(settings, backend, workers=1, devices=None)
            if pipeline.digests() != digests:
                raise CcffError("a Ray worker has other models than this machine")
            self._pipeline = pipeline
        with self._pipeline.backend.undisturbed():
            return work(self._pipeline, items)


class RayPool:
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

    def do(self, work: Callable[[Pipeline, list[Item]], T], number: int, items: list[Item]) -> T:
        if not can_travel(items):
            return work(self._pipeline, items)
        worker = self._idle.get()
        try:
            return ray.get(worker.do.remote(work, items))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise CcffError(f"a Ray worker failed: {error}. The same command resumes") from error
        finally:
            self._idle.put(worker)

"""Helper processes, for long jobs: one Python process cannot keep a GPU or many cores busy.

Each helper has its own pipeline, and takes whole batches of files. They are started here, not by
multiprocessing, which would run the caller's main script again in each.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from .errors import CcffError
from .media.archives import Member
from .media.inputs import Item
from .pipeline import Pipeline


def can_travel(items: list[Item]) -> bool:
    """Whether a batch only says where its photos are, and so is cheap to send elsewhere."""
    return all(isinstance(item.content, str | Member | Exception) for item in items)


class WorkerPool(Protocol):
    size: int  # how many batches it can work on at once
    takes_videos: bool  # whether they should be put by for `videos`

    def do[T](self, work: Callable[[Pipeline, list[Item]], T], number: int, items: list[Item]) -> T:
        """Work on a job's `number`th batch. Any thread may call this."""

    def videos[T](
        self,
        work: Callable[[Pipeline, list[Item]], T],
        items: list[Item],
        starts: Mapping[str, int],
    ) -> Generator[T, None, None] | None:
        """Work on many videos at once, or None if they are better done here, one after another."""


class LocalPool:
    takes_videos = False

    def __init__(self, pipeline: Pipeline, most: int) -> None:
        self._pipeline, self.size, self._folder = pipeline, most, os.getcwd()
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._starting: list[threading.Thread] | None = None
        self._lock = threading.Lock()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.ready = 0
        weakref.finalize(self, _stop, self.processes)

    def do[T](self, work: Callable[[Pipeline, list[Item]], T], number: int, items: list[Item]) -> T:
        """In a helper if one is free, and otherwise here."""
        if not can_travel(items):
            return work(self._pipeline, items)
        if number >= self._pipeline.backend.helpers_after:
            self.start()
        try:
            helper = self._idle.get_nowait()
        except Empty:
            return work(self._pipeline, items)
        try:
            helper.send((work, items))
            answer, error = helper.recv()
        except (EOFError, OSError) as cause:
            raise CcffError("a worker process stopped. The same command resumes") from cause
        self._idle.put(helper)
        if error:
            raise error
        return answer

    def videos(self, *_: object) -> None:
        """Each video's frames already use every core."""

    def start(self, wait: bool = False) -> None:
        with self._lock:
            if self._starting is None:
                openers = self._pipeline.backend.helpers(self.size if self.size > 1 else 0)
                self._starting = [
                    threading.Thread(target=self._spawn, args=[o], daemon=True) for o in openers
                ]
                for thread in self._starting:
                    thread.start()
        for thread in self._starting if wait else ():
            thread.join()

    def _spawn(self, opener: object) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-c", "from ccfftool.workers import serve; serve()"]
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        limits = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # A helper that cannot start, for want of memory say, is only one helper fewer.
        with theirs, suppress(OSError):
            self.processes.append(
                subprocess.Popen(
                    command, stdin=theirs.fileno(), cwd=self._folder, env=os.environ | limits
                )
            )
        with suppress(EOFError, OSError):
            helper, pipeline = Connection(ours.detach()), self._pipeline
            helper.send((opener, pipeline.settings, pipeline.models, pipeline.backend.limits))
            helper.recv()
            self.ready += 1
            self._idle.put(helper)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def serve() -> None:
    """A helper's life. It ends when its parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Connection(0)
    with suppress(EOFError, ConnectionError, CcffError, MemoryError):
        opener, settings, models, limits = parent.recv()
        backend = opener()
        backend.limits = limits
        pipeline = Pipeline(settings, models, backend)
        parent.send(None)
        with backend.undisturbed():
            while True:
                work, items = parent.recv()
                answer: tuple[Any, Exception | None]
                try:
                    answer = work(pipeline, items), None
                except Exception as error:
                    answer = None, error
                parent.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))

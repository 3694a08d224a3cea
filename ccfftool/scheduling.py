"""Spreads a stream of work over the cores, with a bounded amount in flight."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def batches(items: Iterable[T], weight: Callable[[T], float]) -> Iterator[list[T]]:
    """Consecutive groups, each closed once its weights reach 1."""
    batch, total = [], 0.0
    for item in items:
        batch.append(item)
        if (total := total + weight(item)) >= 1:
            yield batch
            batch, total = [], 0.0
    if batch:
        yield batch


def ordered_map(
    work: Callable[[T], U],
    jobs: Iterable[T],
    workers: int,
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Generator[U, None, None]:
    """Like map(), on threads. It reads only a few jobs ahead of its consumer.

    The consumer's thread holds `waiting` whenever it is only waiting for a result.
    """

    def oldest() -> U:
        with waiting():
            return running.popleft().result()

    pool = ThreadPoolExecutor(workers, "ccfftool")
    running: deque[Future[U]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            while running and (running[0].done() or len(running) >= 3 * workers):
                yield oldest()
        while running:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)

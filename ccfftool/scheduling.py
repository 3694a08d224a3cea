"""Spreads a stream of work over the cores, with a bounded amount in flight."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path


def cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, within any CPU quota of its container."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([visible or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores: those of this process's control group and the groups above it, in v2 or v1."""
    groups, mount = [], root / "sys/fs/cgroup"
    with suppress(OSError):
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
    for _, controllers, path in groups:
        if not controllers:
            top, names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, names = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with suppress(OSError):
                quota, period = " ".join((top / group / n).read_text() for n in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def batches[T](items: Iterable[T], weight: Callable[[T], float]) -> Iterator[list[T]]:
    """Consecutive groups, each closed once its weights reach 1."""
    batch, total = [], 0.0
    for item in items:
        batch.append(item)
        if (total := total + weight(item)) >= 1:
            yield batch
            batch, total = [], 0.0
    if batch:
        yield batch


def ordered_map[T, U](
    work: Callable[[T], U],
    jobs: Iterable[T],
    workers: int,
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    threads: ThreadPoolExecutor | None = None,
) -> Generator[U, None, None]:
    """Like map(), on threads. It reads only a few jobs ahead of its consumer.

    The consumer's thread holds `waiting` whenever it is only waiting for a result. Two maps
    that feed each other may share their `threads`.
    """

    def oldest() -> U:
        with waiting():
            return running.popleft().result()

    pool = threads or ThreadPoolExecutor(workers, "ccfftool")
    running: deque[Future[U]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            while running and (running[0].done() or len(running) >= 3 * workers):
                yield oldest()
        while running:
            yield oldest()
    finally:
        if not threads:
            pool.shutdown(cancel_futures=True)

"""The main job: photos and videos in, a run folder out."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import get_args

from . import views
from .errors import CcffError
from .frontalizer import EVERYTHING, Frontalizer
from .inputs import Item, PathLike, name_roots
from .layout import REPORT
from .results import Result
from .runs import drafting, report
from .runs.folder import RunFolder, open_run
from .runs.reels import Reels
from .runs.writers import Shard, gate
from .video.frames import unrolled

COUNT_SECONDS = 0.5  # a new run waits this long for its inputs to be counted


@dataclass
class Summary:
    """The counts of one call to `write_run`."""

    total: int  # inputs to process. In a large new run, it grows while they are counted
    skipped: int  # inputs that an earlier call finished
    ok: int = 0
    no_face: int = 0
    errors: int = 0
    faces: int = 0
    seconds: float = 0.0
    videos: int = 0  # how many of the inputs that are done
    frames: int = 0
    _began: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def done(self) -> int:
        return self.ok + self.no_face + self.errors

    def count(self, faces: int, error: str | None) -> None:
        self.errors += bool(error)
        self.ok += bool(faces and not error)
        self.no_face += not (faces or error)
        self.faces += faces
        self.tick()

    def tick(self) -> None:
        self.seconds = time.monotonic() - self._began


@dataclass(frozen=True)
class Output:
    """How the results are kept."""

    format: views.Format = "jpg"
    tar: bool = False
    video_out: bool = False


def write_run(
    frontalizer: Frontalizer,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    format: views.Format = "jpg",
    tar: bool = False,
    video_out: bool = False,
    shard: tuple[int, int] = (0, 1),
    progress: Callable[[Summary, Result], None] | None = None,
) -> Summary:
    """Write views, a manifest and a report to `out`, going on from any earlier run there.

    `progress` is called after each photo or frame. Raises CcffError if the job cannot run or go on.
    """
    output = Output(format, tar, video_out)
    return run_job(
        frontalizer, inputs, Path(out), output, shard, progress or (lambda *_: None), bool(progress)
    )


def run_job(
    frontalizer: Frontalizer,
    inputs: PathLike | Iterable[PathLike],
    out: Path,
    output: Output,
    part: tuple[int, int],
    progress: Callable[[Summary, Result], None],
    whole: bool,
) -> Summary:
    """Unless `whole`, `progress` is given photos' results without their faces."""
    settings, summary = frontalizer.settings, Summary(0, 0)
    if output.format not in get_args(views.Format):
        raise ValueError(f"format must be one of {get_args(views.Format)}, not {output.format!r}")
    if output.video_out and settings.best_per_track:
        raise ValueError("video_out needs every frame's view, which best_per_track leaves out")
    if not 0 <= part[0] <= part[1] or part[1] < 1:
        raise ValueError(f"shard must be (I, N) with I from 0 to N, not {part}")
    shard = Shard(part[0] % part[1], part[1])
    roots = name_roots([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    digests = frontalizer.digests()
    chosen = {key: value for key, value in asdict(settings).items() if key not in digests}
    facts = {"settings": chosen | asdict(output), "models": digests}

    def own(items: Iterable[Item]) -> Iterator[Item]:
        return (item for item in items if shard.takes(item.source))

    survey, finished = own(EVERYTHING.some(roots)), threading.Event()
    try:
        with open_run(out, facts, roots, shard) as run:
            if counts := run.reconcile(survey):
                summary.total, summary.skipped = counts
            else:
                (
                    counter := threading.Thread(target=_count, args=(survey, summary, finished))
                ).start()
                counter.join(COUNT_SECONDS)
            items = own(EVERYTHING.all(roots)) if summary.total or not counts else ()
            remaining = (
                (item for item in items if not run.is_done(item.source)) if counts else items
            )
            seconds, frames = _process(
                frontalizer,
                remaining,
                run,
                Reels(run, out, settings, output.video_out),
                summary,
                progress,
                whole,
            )
            run.save()
            if summary.done or not (out / REPORT).exists():
                with gate(out):
                    report.write(out, roots, seconds, frames)
    except OSError as error:
        raise CcffError(
            f"cannot write to {out}: {error.strerror or error}. "
            "Once that is mended, the same command resumes."
        ) from error
    finally:
        finished.set()
    summary.total = summary.done
    summary.tick()
    return summary


def _count(items: Iterable[Item], summary: Summary, finished: threading.Event) -> None:
    with suppress(CcffError):  # the job meets the same fault, and reports it
        for _ in items:
            if finished.is_set():
                return
            summary.total += 1


def _process(
    frontalizer: Frontalizer,
    items: Iterable[Item],
    run: RunFolder,
    reels: Reels,
    summary: Summary,
    progress: Callable[[Summary, Result], None],
    whole: bool,
) -> tuple[dict[str, float], report.Choice]:
    """Returns the seconds spent in each stage, and the frames' pictures for the report."""
    seconds, frames = Counter[str](), report.Choice()
    starts = {source: tracker.next_frame for source, tracker in run.unfinished.items()}
    work = partial(drafting.work, store=run.store, whole=whole)
    with closing(
        frontalizer.stream(unrolled(items, frontalizer.settings.every, starts), work)
    ) as stream:
        for batch in stream:
            seconds.update(batch.seconds)
            if batch.photos.entries:
                entries, rows = drafting.place(run, batch.photos)
                run.put_rows(rows, {})
                for entry in entries:
                    summary.count(len(entry.names), entry.error)
                    progress(summary, entry.result or Result(entry.source, error=entry.error))
            for reel, results in reels.add(batch.frames):
                if reel.finished:
                    summary.videos += 1
                    summary.count(reel.faces, reel.error)
                    results[-1] = replace(results[-1], error=reel.error)
                for result in results:
                    summary.frames += result.frame is not None
                    summary.tick()
                    for face in result.faces:
                        frames.offer_frame(face)
                    progress(summary, result)
    return dict(seconds), frames

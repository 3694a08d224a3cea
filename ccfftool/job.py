"""The main job: photos and videos in, a run folder out."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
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
from .runs import drafting, report, staging
from .runs.folder import RunFolder
from .runs.opening import open_run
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
    passed_over: Counter[str] = field(default_factory=Counter)  # other files, by extension
    _began: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def done(self) -> int:
        return self.ok + self.no_face + self.errors

    def count(self, faces: int, error: str | None, had_faces: bool = False) -> None:
        """A resumed video `had_faces` if an earlier job found any."""
        self.errors += bool(error)
        self.ok += bool((faces or had_faces) and not error)
        self.no_face += not (faces or had_faces or error)
        self.faces += faces
        self.tick()

    def tick(self) -> None:
        self.seconds = time.monotonic() - self._began


Progress = Callable[[Summary, Result], None]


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
    progress: Progress | None = None,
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
    progress: Progress,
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

    def walk(passed_over: Counter[str] | None = None) -> Iterator[Item]:
        return own(replace(EVERYTHING, passed_over=passed_over).all(roots))

    work = Work(frontalizer, output.video_out, summary, progress, whole)
    surveyed, finished = Counter[str](), threading.Event()
    items = own(replace(EVERYTHING, passed_over=surveyed).some(roots))
    with write_errors(out), open_run(out, facts, roots, shard) as run:
        survey = run.reconcile(items)
        staging.discard(run, own_too=not run.redo)
        if survey is None:
            (counter := threading.Thread(target=_count, args=(items, summary, finished))).start()
            try:
                counter.join(COUNT_SECONDS)
                work.do(run, walk(summary.passed_over))
            finally:
                finished.set()
        else:
            summary.total, summary.skipped, summary.passed_over = *survey, surveyed
            if run.redo:
                with staging.staged(run, facts) as new:
                    new.reconcile((i for i in walk() if i.source in run.redo), scratch=True)
                    again = {source for source in run.redo if not new.is_done(source)}
                    summary.skipped += len(run.redo) - len(again)
                    work.do(new, (item for item in walk() if item.source in again))
                    staging.keep_what_failed(run, new)
            if survey.to_do > len(run.redo):
                work.do(run, (item for item in walk() if not run.is_done(item.source)))
        if summary.done or run.redo or not (out / REPORT).exists():
            work.report(out, roots)
    summary.total = summary.done
    summary.tick()
    return summary


@contextmanager
def write_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CcffError(
            f"cannot write to {out}: {error.strerror or error}. "
            "Once that is mended, the same command resumes."
        ) from error


def _count(items: Iterable[Item], summary: Summary, finished: threading.Event) -> None:
    with suppress(CcffError):  # the job meets the same fault, and reports it
        for _ in items:
            if finished.is_set():
                return
            summary.total += 1


@dataclass
class Work:
    """Takes inputs through the pipeline into a run folder, and gathers what the report needs."""

    frontalizer: Frontalizer
    video_out: bool
    summary: Summary
    progress: Progress
    whole: bool
    seconds: Counter[str] = field(default_factory=Counter)  # by stage
    frames: report.Choice = field(default_factory=report.Choice)

    def do(self, run: RunFolder, items: Iterable[Item]) -> None:
        settings, summary = self.frontalizer.settings, self.summary
        reels = Reels(run, settings, self.video_out)
        starts = {source: tracker.next_frame for source, tracker in run.unfinished.items()}
        work = partial(drafting.work, store=run.store, whole=self.whole)
        with closing(
            self.frontalizer.stream(unrolled(items, settings.every, starts), work)
        ) as stream:
            for batch in stream:
                self.seconds.update(batch.seconds)
                if batch.photos.entries:
                    entries, rows = drafting.place(run, batch.photos)
                    run.put_rows(rows, {})
                    for entry in entries:
                        summary.count(len(entry.names), entry.error)
                        self.progress(
                            summary, entry.result or Result(entry.source, error=entry.error)
                        )
                for reel, results in reels.add(batch.frames):
                    if reel.finished:
                        summary.videos += 1
                        summary.count(reel.faces, reel.error, had_faces=reel.tracker.begun > 0)
                        results[-1] = replace(results[-1], error=reel.error)
                    for result in results:
                        summary.frames += result.frame is not None
                        summary.tick()
                        for face in result.faces:
                            self.frames.offer_frame(face)
                        self.progress(summary, result)
        run.save()

    def report(self, out: Path, roots: dict[str, Path]) -> None:
        with gate(out):
            report.write(out, roots, dict(self.seconds), self.frames, self.summary.passed_over)

"""The main job: photos and videos in, a run folder out."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import get_args

from ..errors import CcffError
from ..files import PathLike
from ..frontalizer import EVERYTHING, Frontalizer
from ..layout import REPORT
from ..media import views
from ..media.frames import is_video, unrolled
from ..media.inputs import Item, name_roots
from ..results import NONE, Result, Summary
from ..runs import encoding, report, staging
from ..runs.folder import RunFolder
from ..runs.locks import Shard, gate
from ..runs.opening import open_run
from ..runs.video_writer import VideoWriter
from ..stages.steady import LEAD_IN

COUNT_SECONDS = 0.5  # a new run waits this long for its inputs to be counted


Progress = Callable[[Summary, Result], None]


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
    progress_faces: bool = True,
) -> Summary:
    """Write views, a manifest and a report to `out`, going on from any earlier run there.

    `progress` is called after each photo or frame. Without `progress_faces` it is given photos'
    results without their faces, which are costly to send from another process.
    Raises CcffError if the job cannot run or go on.
    """
    settings, summary, out = frontalizer.settings, Summary(0, 0), Path(out)
    if format not in get_args(views.Format):
        raise ValueError(f"format must be one of {get_args(views.Format)}, not {format!r}")
    if video_out and settings.best_per_track:
        raise ValueError("video_out needs every frame's view, which best_per_track leaves out")
    if not 0 <= shard[0] <= shard[1] or shard[1] < 1:
        raise ValueError(f"shard must be (I, N) with I from 0 to N, not {shard}")
    shard = Shard(shard[0] % shard[1], shard[1])
    roots = name_roots([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    digests = frontalizer.digests()
    chosen = {key: value for key, value in asdict(settings).items() if key not in digests}
    chosen |= {"format": format, "tar": tar, "video_out": video_out}
    chosen |= {"turned": settings.generator != NONE, "detected": settings.detector != NONE}
    facts = {"settings": chosen | {"boxes": frontalizer.boxes_digest()}, "models": digests}

    def own(items: Iterable[Item]) -> Iterator[Item]:
        return (item for item in frontalizer.with_boxes(items, True) if shard.takes(item.source))

    def walk(passed_over: Counter[str] | None = None) -> Iterator[Item]:
        return own(replace(EVERYTHING, passed_over=passed_over).all(roots))

    whole = progress_faces and progress is not None
    work = Work(frontalizer, video_out, summary, progress or (lambda *_: None), whole)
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
            summary.total, summary.skipped = survey.to_do, survey.done
            summary.passed_over = surveyed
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
        summary, videos = self.summary, VideoWriter(run, self.frontalizer.settings, self.video_out)
        with closing(self._batches(run, items)) as batches:
            for batch in batches:
                self.seconds.update(batch.seconds)
                if batch.photos.entries:
                    entries, rows = encoding.place(run, batch.photos)
                    run.put_rows(rows, {})
                    for entry in entries:
                        summary.left_out += entry.left_out
                        summary.count(len(entry.names), entry.error, had_faces=entry.left_out > 0)
                        bare = Result(entry.source, error=entry.error, left_out=entry.left_out)
                        self.progress(summary, entry.result or bare)
                for video, results in videos.add(batch.frames):
                    if video.path:
                        summary.videos += 1
                        summary.count(video.faces, video.error, had_faces=video.tracker.begun > 0)
                        results[-1] = replace(results[-1], error=video.error)
                    for result in results:
                        summary.frames += result.frame is not None
                        summary.left_out += result.left_out
                        summary.tick()
                        for face in result.faces:
                            self.frames.offer_frame(face)
                        self.progress(summary, result)
        run.save()

    def _batches(
        self, run: RunFolder, items: Iterable[Item]
    ) -> Generator[encoding.Batch, None, None]:
        frontalizer, put_by = self.frontalizer, list[Item]()
        starts = {source: tracker.next_frame for source, tracker in run.unfinished.items()}
        work = partial(encoding.work, store=run.store, whole=self.whole)

        def in_order(items: Iterable[Item]) -> Iterator[encoding.Batch]:
            frames = unrolled(items, frontalizer.settings.every, starts, LEAD_IN)
            return frontalizer.map_batches(frames, work)

        def first() -> Iterator[Item]:
            for item in items:
                if frontalizer.pool.takes_videos and is_video(item):
                    put_by.append(item)
                else:
                    yield item

        yield from in_order(first())
        if put_by:
            yield from frontalizer.pool.videos(work, put_by, starts) or in_order(put_by)

    def report(self, out: Path, roots: dict[str, Path]) -> None:
        with gate(out):
            turned, others = self.frontalizer.settings.generator != NONE, self.summary.passed_over
            report.write(out, roots, dict(self.seconds), self.frames, others, turned)

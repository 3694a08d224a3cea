"""The main job: photos in, a run folder out."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import get_args

import pyarrow as pa

from . import manifest, views
from .errors import CcffError, PhotoError
from .frontalizer import Frontalizer
from .inputs import EXTENSIONS, Item, PathLike, Stamp, name_roots, walk
from .pipeline import Pipeline
from .results import Result
from .runfolder import RunFolder, open_run, write_draft


@dataclass
class Summary:
    """The counts of one call to `write_run`."""

    total: int  # inputs to process
    skipped: int  # inputs that an earlier call finished
    ok: int = 0
    no_face: int = 0
    errors: int = 0
    faces: int = 0
    seconds: float = 0.0
    _began: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def done(self) -> int:
        return self.ok + self.no_face + self.errors

    def count(self, faces: int, error: str | None) -> None:
        self.errors += bool(error)
        self.ok += bool(faces and not error)
        self.no_face += not (faces or error)
        self.faces += 0 if error else faces
        self.seconds = time.monotonic() - self._began


@dataclass(slots=True)
class Entry:
    """What one input gave, once its pictures are written as drafts."""

    source: str
    stamp: Stamp
    error: str | None
    faces: int
    drafts: dict[str, str]  # by the names that they are to have
    result: Result | None  # only if asked for: it is large to send between processes


def write_run(
    frontalizer: Frontalizer,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    format: views.Format = "jpg",
    progress: Callable[[Summary, Result], None] | None = None,
) -> Summary:
    """Write views and a manifest to `out`, going on from any earlier run there.

    `progress` is called after each input. Raises CcffError if the job cannot run or go on.
    """

    def report(summary: Summary, entry: Entry) -> None:
        if progress:
            progress(summary, entry.result or Result(entry.source, error=entry.error))

    return run_job(frontalizer, inputs, out, format, report, whole=bool(progress))


def run_job(
    frontalizer: Frontalizer,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    format: views.Format,
    report: Callable[[Summary, Entry], None],
    whole: bool = False,
) -> Summary:
    if format not in get_args(views.Format):
        raise ValueError(f"format must be one of {get_args(views.Format)}, not {format!r}")
    started, settings = time.monotonic(), frontalizer.settings
    roots = name_roots([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    chosen = {key: getattr(settings, key) for key in ("faces", "min_face", "size", "masks")}
    facts = {
        "settings": chosen | {"format": format},
        "models": {role: model.digest() for role, model in frontalizer.models.items()},
    }
    survey = photos_in(roots)
    try:
        with open_run(Path(out), facts, roots) as run:
            done, to_do = run.reconcile(survey)
            summary = Summary(to_do, len(done), _began=started)
            remaining = (
                (item for item in photos_in(roots) if item.source not in done) if to_do else ()
            )
            work = partial(draft_batch, folder=run.drafts, format=format, whole=whole)
            with closing(frontalizer.stream(remaining, work)) as stream:
                for entries, rows in stream:
                    for entry in _placed(run, entries, rows):
                        summary.count(entry.faces, entry.error)
                        report(summary, entry)
    except OSError as error:
        raise CcffError(
            f"cannot write to {out}: {error.strerror or error}. "
            "Once that is mended, the same command resumes."
        ) from error
    summary.seconds = time.monotonic() - started
    return summary


def photos_in(roots: dict[str, Path]) -> Iterator[Item]:
    """Raises at once if there are none."""
    items = chain.from_iterable(walk(name, root) for name, root in roots.items())
    if (first := next(items, None)) is None:
        where = ", ".join(map(str, roots.values())) or "an empty list of inputs"
        raise CcffError(f"no photos in {where} (looked for {' '.join(EXTENSIONS)})")
    return chain([first], items)


def draft_batch(
    pipeline: Pipeline, items: list[Item], folder: str, format: views.Format, whole: bool
) -> tuple[list[Entry], pa.Table]:
    """All of a batch's writing that can be done apart from the other batches."""
    results, entries, outputs = pipeline(items), [], []
    with pipeline.timed("write"):
        for item, result in zip(items, results, strict=True):
            drafts = {}
            for face in result.faces:
                outputs.append(views.view_path(item.source, face.face, format))
                drafts[outputs[-1]] = write_draft(folder, views.encode(face.view, format))
                if face.mask is not None:
                    drafts[views.mask_path(outputs[-1])] = write_draft(
                        folder, views.encode(face.mask, "png")
                    )
            entries.append(
                Entry(
                    item.source,
                    item.stamp,
                    result.error,
                    len(result.faces),
                    drafts,
                    result if whole else None,
                )
            )
        return entries, manifest.table_of(results, [item.stamp for item in items], outputs)


def _placed(run: RunFolder, entries: list[Entry], rows: pa.Table) -> list[Entry]:
    run.announce(name for entry in entries for name in entry.drafts)
    for number, entry in enumerate(entries):
        try:
            run.put_views(entry.drafts)
        except PhotoError as error:
            failed = Result(entry.source, error=str(error))
            entries[number] = replace(entry, error=failed.error, faces=0, result=failed)
            rows = manifest.replaced(
                rows, entry.source, manifest.table_of([failed], [entry.stamp], [])
            )
    run.put_rows(rows)
    return entries

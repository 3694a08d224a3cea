"""The main job: photos in, a run folder out."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import get_args

from . import manifest, views
from .errors import CcffError, PhotoError
from .inputs import EXTENSIONS, Item, PathLike, name_roots, walk
from .pipeline import Frontalizer
from .results import Result
from .runfolder import open_run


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

    @property
    def done(self) -> int:
        return self.ok + self.no_face + self.errors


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
    if format not in get_args(views.Format):
        raise ValueError(f"format must be one of {get_args(views.Format)}, not {format!r}")
    started, settings = time.monotonic(), frontalizer.settings
    roots = name_roots([inputs] if isinstance(inputs, str | os.PathLike) else inputs)

    def items() -> Iterator[Item]:
        return chain.from_iterable(walk(name, root) for name, root in roots.items())

    def encode(item: Item, result: Result) -> tuple[Item, Result, dict[str, bytes]]:
        files = {
            views.view_path(item.source, face.face, format): views.encode(face.view, format)
            for face in result.faces
        }
        return item, result, files

    survey = items()
    if (first := next(survey, None)) is None:
        where = ", ".join(map(str, roots.values())) or "an empty list of inputs"
        raise CcffError(f"no photos in {where} (looked for {' '.join(EXTENSIONS)})")
    facts = {
        "settings": {"faces": settings.faces, "min_face": settings.min_face, "format": format},
        "models": {role: model.digest() for role, model in frontalizer.models.items()},
    }
    try:
        with open_run(Path(out), facts, roots) as run:
            done, to_do = run.reconcile(chain([first], survey))
            summary = Summary(to_do, len(done))
            remaining = (item for item in items() if item.source not in done) if to_do else ()
            with closing(frontalizer.stream(remaining, encode)) as stream:
                for item, result, files in stream:
                    try:
                        run.put_views(files)
                    except PhotoError as error:
                        result, files = Result(item.source, error=str(error)), {}
                    run.put_rows(manifest.rows_of(result, item.stamp, list(files)))
                    summary.ok += result.status == "ok"
                    summary.no_face += result.status == "no_face"
                    summary.errors += result.status == "error"
                    summary.faces += len(result.faces)
                    summary.seconds = time.monotonic() - started
                    if progress:
                        progress(summary, result)
    except OSError as error:
        raise CcffError(
            f"cannot write to {out}: {error.strerror or error}. "
            "Once that is mended, the same command resumes."
        ) from error
    summary.seconds = time.monotonic() - started
    return summary

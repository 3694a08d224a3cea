"""Writes a run folder so that it can be stopped at any instant, and resumed.

The manifest is the truth: an input is done once its rows are in a part. Views are written before
their rows, and each is named in a journal first, so the next run can clear away those whose rows
never arrived. Nothing is deleted unless the journal names it and it carries our tag.
"""

import errno
import itertools
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from filelock import FileLock, Timeout

from .errors import CcffError, PhotoError
from .inputs import Item
from .layout import JOURNAL, LOCK, MANIFEST, PICTURES, VIEWS
from .manifest import Manifest
from .record import claim
from .views import is_view, mask_path

PART_ROWS, PART_SECONDS = 4096, 10
_NAME_TROUBLE = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_numbers = itertools.count()


def write_draft(drafts: str, content: bytes) -> str:
    """Each worker has a folder of its own, since a folder takes one new file at a time."""
    folder = f"{drafts}/{os.getpid()}.{threading.get_ident()}"
    path = f"{folder}/{next(_numbers)}"
    try:
        file = open(path, "wb")  # noqa: SIM115
    except FileNotFoundError:
        os.mkdir(folder)
        file = open(path, "wb")  # noqa: SIM115
    with file:
        file.write(content)
    return path


class RunFolder:
    def __init__(self, folder: Path, journal: BinaryIO, masks: bool) -> None:
        self._folder, self._journal, self._masks = folder, journal, masks
        self._manifest = Manifest(folder / MANIFEST)
        self.drafts = os.path.abspath(folder / VIEWS / ".ccfftool.draft")
        self.clear_drafts()
        os.makedirs(self.drafts, exist_ok=True)
        self._began = os.stat(self.drafts).st_mtime_ns  # by the file system's own clock
        self._rows: list[pa.Table] = []
        self._saved_at = time.monotonic()

    def reconcile(self, items: Iterable[Item]) -> tuple[set[str], int]:
        """Forget errors, and inputs that changed or lost a view.

        Returns the inputs that are done, and how many there are to do.
        """
        stamps, stale, damaged = {}, set(), set()
        columns = ("source", "status", "output", "source_bytes", "source_mtime_ns")
        for source, status, output, *stamp in self._manifest.read(*columns):
            stamps[source] = tuple(stamp)
            if status == "error":
                stale.add(source)
            elif output and not all(
                os.path.lexists(f"{self._folder}/{n}") for n in self._files(output)
            ):
                damaged.add(source)
        done, to_do = set(), 0
        for item in items:
            source = item.source
            # An input that is out of reach today keeps what it gave before.
            unchanged = isinstance(item.content, OSError) or (
                stamps.get(source) == item.stamp and source not in damaged
            )
            if unchanged and source in stamps and source not in stale:
                done.add(source)
                continue
            to_do += 1
            if source in stamps:
                stale.add(source)
        if stale:
            rows = self._manifest.read("source", "output")
            self.announce(
                n
                for source, output in rows
                if output and source in stale
                for n in self._files(output)
            )
            self._manifest.remove(stale)
        self._sweep()
        return done, to_do

    def put_views(self, drafts: dict[str, str]) -> None:
        """Move one input's announced drafts to their names, or none of them."""
        paths = [f"{self._folder}/{name}" for name in drafts]
        for name, path in zip(drafts, paths, strict=True):
            # A view of ours from before this run has lost its row. One from this run has
            # another source, whose name differs only in a way that the file system ignores.
            if os.path.lexists(path) and not (
                is_view(Path(path)) and os.stat(path).st_mtime_ns <= self._began
            ):
                raise PhotoError(f"another file is in the way of its view: {name}")
        for path, draft in zip(paths, drafts.values(), strict=True):
            try:
                try:
                    os.replace(draft, path)
                except FileNotFoundError:
                    os.makedirs(os.path.dirname(path))
                    os.replace(draft, path)
            except OSError as error:
                if error.errno not in _NAME_TROUBLE:
                    raise
                for written in paths[: paths.index(path)]:
                    os.unlink(written)
                raise PhotoError(f"cannot write its view: {error.strerror}") from error

    def put_rows(self, rows: pa.Table) -> None:
        self._rows.append(rows)
        if (
            sum(map(len, self._rows)) >= PART_ROWS
            or time.monotonic() - self._saved_at > PART_SECONDS
        ):
            self.save()
            self._journal.truncate(0)

    def save(self) -> None:
        # Taken first: an interruption may lose these rows, but cannot write them twice.
        rows, self._rows, self._saved_at = self._rows, [], time.monotonic()
        if rows:
            self._manifest.append(rows)

    def clear_drafts(self) -> None:
        with suppress(OSError):
            os.unlink(self.drafts)  # a run folder may hold a single draft by this name
        shutil.rmtree(self.drafts, ignore_errors=True)

    def announce(self, outputs: Iterable[str]) -> None:
        """Name views in the journal, before they are written or their rows removed."""
        # Each entry opens with its separator, so that a torn one cannot spoil the next.
        self._journal.write("".join(f"\0{output}" for output in outputs).encode())
        self._journal.flush()

    def _files(self, output: str) -> list[str]:
        return [output, mask_path(output)] if self._masks else [output]

    def _sweep(self) -> None:
        self._journal.seek(0)
        if orphans := set(self._journal.read().decode(errors="replace").split("\0")) - {""}:
            orphans.difference_update(
                n
                for (output,) in self._manifest.read("output")
                if output
                for n in self._files(output)
            )
            for name in orphans:
                inside = name.partition("/")[0] in PICTURES and ".." not in name.split("/")
                if inside and is_view(self._folder / name):
                    (self._folder / name).unlink()
        self._journal.truncate(0)


@contextmanager
def open_run(folder: Path, facts: dict[str, Any], roots: dict[str, Path]) -> Iterator[RunFolder]:
    """Begin or resume the run that `facts` describes, as its only writer."""
    if folder.exists() and not folder.is_dir():
        raise CcffError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise CcffError(f"another process is already writing to {folder}") from error
    with lock:
        claim(folder, facts, roots)
        with (folder / JOURNAL).open("a+b") as journal:
            run = RunFolder(folder, journal, facts["settings"]["masks"])
            try:
                yield run
            except BaseException:
                with suppress(OSError):
                    run.save()
                raise
            finally:
                run.clear_drafts()
            run.save()
        (folder / JOURNAL).unlink()

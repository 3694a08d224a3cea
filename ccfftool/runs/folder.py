"""Writes a run folder so that it can be stopped at any instant, and resumed.

The manifest is the truth: an input is done once its rows are in a part. Views are written before
their rows, and each is named in a journal first, so the next run can clear away those whose rows
never arrived. A part also says how far each video in it had got.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ..errors import CcffError
from ..inputs import Item, Stamp
from ..layout import MANIFEST
from ..video.tracking import Tracker
from ..views import clip_path
from .manifest import Manifest
from .record import claim
from .stores import Loose, Tarred
from .writers import Shard, gate, writing

PART_ROWS, PART_SECONDS, PART_BYTES = 4096, 10, 64 << 20


class Hashes:
    """A set that holds eight bytes for each member, by its hash."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        self._sorted = np.concatenate([np.zeros(0, np.int64), *parts])
        self._sorted.sort()

    @staticmethod
    def of(members: Iterable[object]) -> np.ndarray:
        return np.fromiter(map(hash, members), np.int64)

    def __contains__(self, member: object) -> bool:
        place = self._sorted.searchsorted(key := hash(member))
        return bool(place < len(self._sorted) and self._sorted[place] == key)


class RunFolder:
    def __init__(self, folder: Path, shard: Shard, store: Loose, journal: BinaryIO) -> None:
        self._folder, self._shard, self._journal, self.store = folder, shard, journal, store
        self.manifest = Manifest(folder / MANIFEST, shard.tag)
        self.unfinished: dict[str, Tracker] = {}  # the videos to go on with
        self._known, self._stale = Hashes([]), set[str]()
        self._rows: list[pa.Table] = []
        self._videos: dict[str, tuple[Stamp, Tracker] | None] = {}
        self._saved_at = time.monotonic()

    def reconcile(self, items: Iterable[Item]) -> list[int] | None:
        """Forget errors, and inputs that changed or lost a view.

        Returns how many inputs are to do and how many are done, or None if the run is new.
        """
        videos = {s: state for s, state in self.manifest.videos().items() if self._shard.takes(s)}
        sources = [Hashes.of(videos)]
        stamps = [Hashes.of((source, *state["stamp"]) for source, state in videos.items())]
        stale, damaged = self._stale, set[str]()
        for table in self.manifest.tables(
            "source", "source_bytes", "source_mtime_ns", "status", "output"
        ):
            rows = [
                row
                for row in zip(*table.to_pydict().values(), strict=True)
                if self._shard.takes(row[0])
            ]
            sources.append(Hashes.of({row[0] for row in rows}))
            stamps.append(Hashes.of({row[:3] for row in rows}))
            stale.update(row[0] for row in rows if row[3] == "error")
            damaged.update(row[0] for row in rows if row[4] and not self.store.holds(row[4]))
        counts = None
        if any(map(len, sources)):
            self._known, stamped, counts = Hashes(sources), Hashes(stamps), [0, 0]
            for source, content, stamp in items:
                # An input that is out of reach today keeps what it gave before.
                if (known := source in self._known) and not isinstance(content, OSError):
                    if (source, *stamp) not in stamped or source in damaged:
                        stale.add(source)
                    elif source in videos and source not in stale:
                        self.unfinished[source] = Tracker.restored(videos[source]["tracker"])
                counts[known and self.is_done(source)] += 1
        with gate(self._folder):
            self._forget(stale)
        return counts

    def is_done(self, source: str) -> bool:
        return source in self._known and source not in self._stale and source not in self.unfinished

    def announce(self, outputs: Iterable[str]) -> None:
        """Name views in the journal, before they are written or their rows removed."""
        # Each entry opens with its separator, so that a torn one cannot spoil the next.
        self._journal.write("".join(f"\0{output}" for output in outputs).encode())
        self._journal.flush()

    def put_rows(self, rows: pa.Table, videos: dict[str, tuple[Stamp, Tracker] | None]) -> None:
        """`videos` says how far these rows take any video, with None once it is finished."""
        self._rows, self._videos = [*self._rows, rows], self._videos | videos
        full = sum(map(len, self._rows)) >= PART_ROWS or self.store.held > PART_BYTES
        if full or time.monotonic() - self._saved_at > PART_SECONDS:
            self.save()
            self._journal.truncate(0)

    def save(self) -> None:
        # Taken first: an interruption may lose these rows, but cannot write them twice.
        rows, videos, self._rows, self._videos = self._rows, self._videos, [], {}
        self._saved_at = time.monotonic()
        if rows:
            self.store.seal(self.manifest.next_part)
            states = {
                s: state and {"stamp": state[0], "tracker": state[1].stored()}
                for s, state in videos.items()
            }
            self.manifest.append(rows, states)

    def _forget(self, stale: set[str]) -> None:
        if stale:
            for table in self.manifest.tables("source", "output", "track"):
                rows = [
                    row
                    for row in zip(*table.to_pydict().values(), strict=True)
                    if row[1] and row[0] in stale
                ]
                self.announce(output for _, output, _ in rows)
                self.announce(
                    {clip_path(source, track) for source, _, track in rows if track is not None}
                )
            self.manifest.remove(stale)
        journals = [
            p
            for p in self._folder.glob(".ccfftool*.journal")
            if self._shard.overlaps(Shard.named(p.name))
        ]
        if orphans := {
            n
            for path in journals
            for n in path.read_bytes().decode(errors="replace").split("\0")
            if n
        }:
            for table in self.manifest.tables("output"):
                orphans.difference_update(table["output"].to_pylist())
            self.store.drop(orphans)
        self._journal.truncate(0)
        for path in journals:
            if (other := Shard.named(path.name)) != self._shard:
                Loose(self._folder, other.tag, self.store.format, False).close()
                path.unlink()


@contextmanager
def open_run(
    folder: Path, facts: dict[str, Any], roots: dict[str, Path], shard: Shard
) -> Iterator[RunFolder]:
    """Begin or resume the run that `facts` describes, as the only writer of this shard."""
    if folder.exists() and not folder.is_dir():
        raise CcffError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    settings, path = facts["settings"], folder / f".ccfftool{shard.tag}.journal"
    store = (Tarred if settings["tar"] else Loose)(
        folder, shard.tag, settings["format"], settings["masks"]
    )
    with writing(folder, shard):
        with gate(folder):
            claim(folder, facts, roots)
        with path.open("a+b") as journal:
            run = RunFolder(folder, shard, store, journal)
            store.open()
            try:
                yield run
                run.save()
            except BaseException:
                with suppress(OSError):
                    run.save()
                raise
            finally:
                store.close()
        path.unlink()

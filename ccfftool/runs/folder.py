"""Writes a run folder so that it can be stopped at any instant, and resumed.

The manifest is the truth: an input is done once its rows are in a part. Views are written before
their rows, and each is named in a journal first, so the next run can clear away those whose rows
never arrived. A part also says how far each video in it had got.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ..layout import MANIFEST
from ..media.inputs import Item, Stamp
from ..stages.track import Tracker
from .locks import Shard, gate
from .manifest import Manifest
from .stores import FileStore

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


class Survey(NamedTuple):
    """How many of a resumed run's inputs are in each state."""

    to_do: int
    done: int


class RunFolder:
    def __init__(self, folder: Path, shard: Shard, store: FileStore, journal: BinaryIO) -> None:
        self.folder, self.shard, self._journal, self.store = folder, shard, journal, store
        self.manifest = Manifest(folder / MANIFEST, shard.tag)
        self.unfinished: dict[str, Tracker] = {}  # the videos to go on with
        self.redo = set[str]()  # inputs to do again, whose stored faces stay until then
        self._known, self._stale = Hashes([]), set[str]()
        self._rows: list[pa.Table] = []
        self._videos: dict[str, tuple[Stamp, Tracker] | None] = {}
        self._saved_at = time.monotonic()

    def reconcile(self, items: Iterable[Item], scratch: bool = False) -> Survey | None:
        """Find the inputs that failed, changed or lost a view. Returns None if the run is new.

        Those that have no faces are forgotten, and the rest are put in `redo`. A `scratch` folder
        holds nothing precious: it forgets all of them, and any input that is not among `items`.
        """
        videos = {s: state for s, state in self.manifest.videos().items() if self.shard.takes(s)}
        sources, with_faces = [Hashes.of(videos)], []
        stamps = [Hashes.of((source, *state["stamp"]) for source, state in videos.items())]
        failed, damaged = set[str](), set[str]()
        for part in self.manifest.records(_Row):
            rows = [row for row in part if self.shard.takes(row.source)]
            sources.append(Hashes.of({row.source for row in rows}))
            with_faces.append(Hashes.of({row.source for row in rows if row.output}))
            stamps.append(Hashes.of({(r.source, r.source_bytes, r.source_mtime_ns) for r in rows}))
            failed.update(row.source for row in rows if row.status == "error")
            damaged.update(r.source for r in rows if r.output and not self.store.holds(r.output))
        survey = None
        if any(map(len, sources)):
            self._known, stamped = Hashes(sources), Hashes(stamps)
            precious = Hashes([] if scratch else with_faces)
            self._stale = {source for source in failed if source not in precious}
            unseen, done, total = self.manifest.sources() if scratch else set(), 0, 0
            for source, content, stamp, _ in items:
                unseen.discard(source)
                # An input that is out of reach today keeps what it gave before.
                if source in self._known and not isinstance(content, OSError):
                    if (source, *stamp) not in stamped or source in damaged or source in failed:
                        (self.redo if source in precious else self._stale).add(source)
                    elif source in videos:
                        self.unfinished[source] = Tracker.restored(videos[source]["tracker"])
                done, total = done + (self.is_done(source) and source not in self.redo), total + 1
            self._stale |= unseen
            survey = Survey(to_do=total - done, done=done)
        self.forget(self._stale)
        return survey

    def is_done(self, source: str) -> bool:
        """An input in `redo` counts as done: it is not this folder that does it again."""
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
        if videos or any(map(len, rows)):
            self.store.seal(self.manifest.next_part)
            states = {
                s: state and {"stamp": state[0], "tracker": state[1].stored()}
                for s, state in videos.items()
            }
            self.manifest.append(rows, states)

    def forget(self, sources: set[str]) -> None:
        """Remove these inputs' rows, and every view that a stopped job left without a row."""
        with gate(self.folder):
            if sources:
                self.announce(self.manifest.pictures(sources))
                self.manifest.remove(sources)
            self._drop_orphans()

    def _drop_orphans(self) -> None:
        journals = [
            p
            for p in self.folder.glob(".ccfftool*.journal")
            if self.shard.overlaps(Shard.named(p.name))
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
            if (other := Shard.named(path.name)) != self.shard:
                FileStore(self.folder, other.tag, self.store.format).close()
                path.unlink()


class _Row(NamedTuple):
    source: str
    source_bytes: int
    source_mtime_ns: int
    status: str
    output: str | None


@contextmanager
def journaled(folder: Path, shard: Shard, store: FileStore) -> Iterator[RunFolder]:
    """The folder, open for writing. Its rows are saved however the block ends."""
    path = folder / f".ccfftool{shard.tag}.journal"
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

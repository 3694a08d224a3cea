"""What a worker makes of a batch for a run folder: drafts of its views, and its rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import PhotoError
from ..media.frames import End, in_video
from ..media.inputs import Item, Stamp
from ..pipeline import Pipeline
from ..results import Result
from .folder import RunFolder
from .manifest import SCHEMA, table_of
from .stores import Drafts, FileStore


@dataclass(slots=True)
class Entry:
    """What a photo or a frame gave."""

    source: str
    stamp: Stamp
    error: str | None
    names: list[str]  # of its views
    drafts: Drafts
    left_out: int
    result: Result | None  # only if asked for: it is large to send between processes


class Encoded(NamedTuple):
    entries: list[Entry]
    rows: pa.Table


class Filmed(NamedTuple):
    """What a frame gave, or a video's end."""

    stamp: Stamp
    result: Result
    path: str | None  # at the end


class Batch(NamedTuple):
    photos: Encoded
    frames: list[Filmed]  # these wait for their tracks
    seconds: dict[str, float]  # by stage


def work(pipeline: Pipeline, items: list[Item], store: FileStore, whole: bool) -> Batch:
    photos: list[tuple[Stamp, Result]] = []
    frames: list[Filmed] = []
    for item, result in zip(items, pipeline(items), strict=True):
        if in_video(item):
            path = item.content.path if isinstance(item.content, End) else None
            frames.append(Filmed(item.stamp, result, path))
        else:
            photos.append((item.stamp, result))
    with pipeline.timed("write"):
        encoded = draft(store, photos, whole)
    return Batch(encoded, frames, pipeline.take_seconds())


def draft(store: FileStore, results: list[tuple[Stamp, Result]], whole: bool) -> Encoded:
    names = [[store.name(face) for face in result.faces] for _, result in results]
    rows = table_of(results, [name for own in names for name in own])
    entries, notes = [], iter(store.notes(rows))
    for (stamp, result), own in zip(results, names, strict=True):
        drafts = Drafts()
        for face, name in zip(result.faces, own, strict=True):
            drafts |= store.draft(face, name) | next(notes)
        entry = Entry(
            source=result.source,
            stamp=stamp,
            error=result.error,
            names=own,
            drafts=drafts,
            left_out=result.left_out,
            result=result if whole else None,
        )
        entries.append(entry)
    return Encoded(entries, rows)


def place(run: RunFolder, encoded: Encoded) -> Encoded:
    """Put the drafts in the store. An entry whose views cannot go there becomes an error."""
    entries, rows = list(encoded.entries), encoded.rows
    lead, failures = run.store.lead(run.manifest.next_part), {}
    run.announce(lead + name for entry in entries for name in entry.names)
    counts = [max(1, len(entry.names)) for entry in entries]
    for n, entry in enumerate(entries):
        try:
            run.store.put(entry.drafts)
        except PhotoError as error:
            failures[n] = entry.stamp, Result(entry.source, error=str(error))
            entries[n] = replace(entry, error=str(error), names=[], result=failures[n][1])
    if failures:
        kept = np.repeat([n not in failures for n in range(len(entries))], counts)
        rows = pa.concat_tables([rows.filter(kept), table_of(list(failures.values()), [])])
    if lead:
        rows = rows.set_column(
            SCHEMA.get_field_index("output"),
            "output",
            pc.binary_join_element_wise(lead, rows["output"], ""),
        )
    return Encoded(entries, rows)

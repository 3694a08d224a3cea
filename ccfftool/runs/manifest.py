"""The manifest's Parquet parts. A photo's rows are in one part, and a video's in many."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import CcffError
from ..files import atomic
from ..media.inputs import Stamp
from ..media.views import clip_path
from ..results import Result

_NUMBER, _VIDEOS = "[0-9]" * 8, "ccfftool.videos"
_FLOATS = pa.list_(pa.float32())
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "status": pa.string(),
        "error": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "track": pa.int64(),
        "face": pa.int32(),
        "score": pa.float32(),
        "box": _FLOATS,
        "landmarks": pa.list_(_FLOATS),
        "yaw": pa.float32(),
        "pitch": pa.float32(),
        "roll": pa.float32(),
        "output": pa.string(),
        "embedding": _FLOATS,
        "identity": pa.float32(),
        "invented": pa.float32(),
        "quality": pa.float32(),
        "source_bytes": pa.int64(),
        "source_mtime_ns": pa.int64(),
    }
)


def table_of(results: Sequence[tuple[Stamp, Result]], outputs: Sequence[str]) -> pa.Table:
    """`outputs` has each face's view, in order."""
    faces = [face for _, result in results for face in result.faces]
    counts = np.array([len(result.faces) for _, result in results], int)
    result_index = np.repeat(np.arange(len(results)), counts.clip(1))
    of_input = {key: [getattr(r, key) for _, r in results] for key in ("source", "status", "error")}
    of_input |= {key: [stamp[n] for stamp, _ in results] for n, key in enumerate(SCHEMA.names[-2:])}
    columns = {key: _column(key, values).take(result_index) for key, values in of_input.items()}
    if faces:
        has_face = counts[result_index] > 0
        rows = pa.array(has_face.cumsum() - 1, mask=~has_face)
        columns["output"] = pa.array(outputs).take(rows)
        for key in (
            "frame",
            "time",
            "track",
            "face",
            "score",
            "yaw",
            "pitch",
            "roll",
            "identity",
            "invented",
            "quality",
        ):
            columns[key] = _column(key, [getattr(face, key) for face in faces]).take(rows)
        for key in ("box", "landmarks", "embedding"):
            columns[key] = _lists(np.array([getattr(face, key) for face in faces])).take(rows)
    empty = {f.name: pa.nulls(len(result_index), f.type) for f in SCHEMA if f.name not in columns}
    return pa.table(columns | empty, SCHEMA)


def is_from(rows: pa.Table, sources: set[str]) -> pa.BooleanArray:
    return pa.array([name in sources for name in rows["source"].to_pylist()], pa.bool_())


def vectors_of(faces: pa.Table) -> np.ndarray:
    return faces["embedding"].combine_chunks().flatten().to_numpy().reshape(len(faces), -1)


def _column(key: str, values: list[Any]) -> pa.Array:
    return pa.array(values, SCHEMA.field(key).type)


def _lists(values: np.ndarray) -> pa.Array:
    nested = pa.array(values.ravel())
    for length in values.shape[:0:-1]:
        nested = pa.ListArray.from_arrays(
            np.arange(0, len(nested) + 1, length, dtype=np.int32), nested
        )
    return nested


class _View(NamedTuple):
    source: str
    output: str
    track: int | None


class Manifest:
    def __init__(self, folder: Path, tag: str | None = None) -> None:
        """A writer gives the `tag` that ends its own parts' names."""
        self._folder, self._tag = folder, tag
        if tag is not None:
            folder.mkdir(exist_ok=True)
            for draft in folder.glob(f".part-{_NUMBER}{tag}.parquet.*.draft"):
                draft.unlink()
            self._next = 1 + max((int(part.stem[5:13]) for part in self._parts()), default=-1)

    @property
    def next_part(self) -> str:
        return f"part-{self._next:08}{self._tag}"

    def continue_from(self, other: "Manifest") -> None:
        """Number new parts after the other's too, so that the two can be merged."""
        self._next = max(self._next, other._next)

    def append(self, tables: list[pa.Table], videos: dict[str, Any]) -> None:
        """`videos` has the state of each video that these rows are from, or None at its end."""
        part, self._next = self._folder / f"{self.next_part}.parquet", self._next + 1
        _write(pa.concat_tables(tables), videos, part)

    def tables(self, *columns: str) -> Iterator[pa.Table]:
        """Each part: these columns, or with none named, all."""
        for part in self._parts():
            with suppress(FileNotFoundError):  # another shard's writer has just emptied it
                yield _read(part, list(columns or SCHEMA.names))[0]

    def records[Row: NamedTuple](self, kind: type[Row]) -> Iterator[list[Row]]:
        """Each part's rows, with the columns that `kind` has as fields."""
        for table in self.tables(*kind._fields):
            yield list(map(kind._make, zip(*table.to_pydict().values(), strict=True)))

    def sources(self) -> set[str]:
        named = {name for table in self.tables("source") for name in table["source"].to_pylist()}
        return named | self.videos().keys()

    def pictures(self, sources: set[str]) -> set[str]:
        """The paths of these inputs' views, and of the clips that their tracks may have."""
        paths = set()
        for rows in self.records(_View):
            own = [row for row in rows if row.output and row.source in sources]
            paths |= {row.output for row in own}
            paths |= {clip_path(row.source, row.track) for row in own if row.track is not None}
        return paths

    def add_missing_columns(self) -> None:
        for part in self._parts():
            _write(*_read(part, SCHEMA.names), part)

    def videos(self) -> dict[str, Any]:
        """The latest state of each video that is not finished."""
        states: dict[str, Any] = {}
        for part in self._parts():
            with suppress(FileNotFoundError):
                states = {source: s for source, s in (states | _read(part, [])[1]).items() if s}
        return states

    def remove(self, sources: set[str]) -> None:
        """The last part goes first, so that a video cut off half way still has its beginning."""
        for part in self._parts()[::-1]:
            names, videos = _read(part, ["source"])
            keep = pc.invert(is_from(names, sources))
            others = {source: state for source, state in videos.items() if source not in sources}
            if not (keep.true_count or others):
                part.unlink()
            elif keep.false_count or others != videos:
                _write(_read(part, SCHEMA.names)[0].filter(keep), others, part)

    def _parts(self) -> list[Path]:
        return sorted(self._folder.glob(f"part-{_NUMBER}*.parquet"))


def _read(part: Path, columns: list[str]) -> tuple[pa.Table, dict[str, Any]]:
    """A column that format 1 lacks is given as nulls."""
    try:
        with part.open("rb") as file:
            parquet = pq.ParquetFile(file)
            videos = json.loads((parquet.metadata.metadata or {}).get(_VIDEOS.encode(), "{}"))
            table = parquet.read(columns, use_threads=False)
        for name in set(columns).difference(table.column_names):
            field = SCHEMA.field(name)
            table = table.append_column(field, pa.nulls(len(table), field.type))
        return table.select(columns), videos
    except pa.ArrowInvalid as error:
        raise CcffError(f"{part} is damaged: {error}") from error


def _write(table: pa.Table, videos: dict[str, Any], part: Path) -> None:
    with (
        atomic(part) as draft,
        draft.open("wb") as file,
        pq.ParquetWriter(file, table.schema, use_dictionary=False) as writer,
    ):
        writer.write_table(table)
        if videos:
            writer.add_key_value_metadata({_VIDEOS: json.dumps(videos)})

"""The manifest's Parquet parts. All the rows of one input are in one part."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .errors import CcffError
from .files import atomic
from .inputs import Stamp
from .results import Result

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
        "source_bytes": pa.int64(),
        "source_mtime_ns": pa.int64(),
    }
)


def table_of(
    results: Sequence[Result], stamps: Sequence[Stamp], outputs: Sequence[str]
) -> pa.Table:
    """`outputs` has each face's view, in order."""
    faces = [face for result in results for face in result.faces]
    counts = np.array([len(result.faces) for result in results])
    owners = np.repeat(np.arange(len(results)), counts.clip(1))
    of_input = {key: [getattr(r, key) for r in results] for key in ("source", "status", "error")}
    of_input |= {"source_bytes": [s[0] for s in stamps], "source_mtime_ns": [s[1] for s in stamps]}
    columns = {
        key: pa.array(values, SCHEMA.field(key).type).take(owners)
        for key, values in of_input.items()
    }
    if faces:
        has_face = counts[owners] > 0
        rows = pa.array(has_face.cumsum() - 1, mask=~has_face)
        columns["output"] = pa.array(outputs).take(rows)
        for key in ("face", "score", "yaw", "pitch", "roll", "identity", "invented"):
            columns[key] = pa.array([getattr(f, key) for f in faces], SCHEMA.field(key).type).take(
                rows
            )
        for key in ("box", "landmarks", "embedding"):
            columns[key] = _lists(np.array([getattr(face, key) for face in faces])).take(rows)
    empty = {f.name: pa.nulls(len(owners), f.type) for f in SCHEMA if f.name not in columns}
    return pa.table(columns | empty, SCHEMA)


def replaced(table: pa.Table, source: str, rows: pa.Table) -> pa.Table:
    return pa.concat_tables(
        [table.filter([s != source for s in table["source"].to_pylist()]), rows]
    )


def _lists(values: np.ndarray) -> pa.Array:
    nested = pa.array(values.ravel())
    for length in values.shape[:0:-1]:
        nested = pa.ListArray.from_arrays(
            np.arange(0, len(nested) + 1, length, dtype=np.int32), nested
        )
    return nested


class Manifest:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        for draft in folder.glob(".part-*.draft"):
            draft.unlink()
        self._next = 1 + max((int(part.stem[5:]) for part in self._parts()), default=-1)

    def append(self, tables: list[pa.Table]) -> None:
        part, self._next = self._folder / f"part-{self._next:08}.parquet", self._next + 1
        _write(pa.concat_tables(tables), part)

    def read(self, *columns: str) -> Iterator[tuple[Any, ...]]:
        for part in self._parts():
            yield from zip(*_read(part, list(columns)).to_pydict().values(), strict=True)

    def remove(self, sources: set[str]) -> None:
        for part in self._parts():
            keep = [name not in sources for name in _read(part, ["source"])["source"].to_pylist()]
            if not any(keep):
                part.unlink()
            elif not all(keep):
                _write(_read(part).filter(keep), part)

    def _parts(self) -> list[Path]:
        return sorted(self._folder.glob(f"part-{'[0-9]' * 8}.parquet"))


def _read(part: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with part.open("rb") as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)
    except pa.ArrowInvalid as error:
        raise CcffError(f"{part} is damaged: {error}") from error


def _write(table: pa.Table, part: Path) -> None:
    with atomic(part) as draft, draft.open("wb") as file:
        pq.write_table(table, file, use_dictionary=False)

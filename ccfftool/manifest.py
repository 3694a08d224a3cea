"""The manifest's Parquet parts. All the rows of one input are in one part."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .errors import CcffError
from .files import atomic
from .inputs import Stamp
from .results import Result

Row = dict[str, Any]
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
_COPIED = ("face", "score", "box", "yaw", "pitch", "roll", "embedding", "identity")


def rows_of(result: Result, stamp: Stamp, outputs: Sequence[str]) -> list[Row]:
    shared: Row = {"source": result.source, "status": result.status, "error": result.error}
    shared |= {"source_bytes": stamp[0], "source_mtime_ns": stamp[1]}
    return [
        shared
        | {key: getattr(face, key) for key in _COPIED}
        | {"landmarks": face.landmarks.tolist(), "output": output}
        for face, output in zip(result.faces, outputs, strict=True)
    ] or [shared]


class Manifest:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        for draft in folder.glob(".part-*.draft"):
            draft.unlink()
        self._next = 1 + max((int(part.stem[5:]) for part in self._parts()), default=-1)

    def append(self, rows: list[Row]) -> None:
        part, self._next = self._folder / f"part-{self._next:08}.parquet", self._next + 1
        _write(pa.Table.from_pylist(rows, SCHEMA), part)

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

"""`export`: a run's embeddings as one array, with a table whose rows match it."""

import csv
import io
import json
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..errors import CcffError
from ..files import atomic
from ..runs.manifest import vectors_of
from ..runs.opening import read_run

Table = Literal["csv", "jsonl"]
MARKER = ".ccfftool.export"
_COLUMNS = (
    *("source", "frame", "time", "track", "face", "score", "box"),
    *("yaw", "pitch", "roll", "identity", "invented", "output", "quality"),
)
_CORNERS = ("x1", "y1", "x2", "y2")


def export(folder: Path, out: Path, kind: Table) -> int:
    """Returns the number of faces."""
    manifest, count, length = read_run(folder)[1], 0, 0
    try:
        array, listing = out / "embeddings.npy", out / f"faces.{kind}"
        if not (out / MARKER).exists() and (array.exists() or any(out.glob("faces.*"))):
            raise CcffError(f"{out} holds files by these names already. Use another --out folder.")
        out.mkdir(parents=True, exist_ok=True)
        (out / MARKER).touch()
        with (
            atomic(array) as array_draft,
            atomic(listing) as listing_draft,
            array_draft.open("wb") as numbers,
            # A spreadsheet reads UTF-8 only after this mark.
            listing_draft.open(
                "w", newline="", encoding="utf-8-sig" if kind == "csv" else "utf-8"
            ) as text,
        ):
            numbers.write(_header(0, 0))
            sheet = csv.DictWriter(
                text, [n for c in _COLUMNS for n in (_CORNERS if c == "box" else [c])]
            )
            if kind == "csv":
                sheet.writeheader()
            for table in manifest.tables("embedding", *_COLUMNS):
                if len(faces := table.filter(table["output"].is_valid())):
                    numbers.write((vectors := vectors_of(faces)).astype("<f4").tobytes())
                    count, length = count + len(vectors), vectors.shape[1]
                for row in faces.select(_COLUMNS).to_pylist():
                    if kind == "csv":
                        row |= dict(zip(_CORNERS, row.pop("box"), strict=True))
                        sheet.writerow({name: _cell(value) for name, value in row.items()})
                    else:
                        text.write(json.dumps(row) + "\n")
            numbers.seek(0)
            numbers.write(_header(count, length))
        # The other kind of table would no longer match the array.
        (out / f"faces.{'jsonl' if kind == 'csv' else 'csv'}").unlink(missing_ok=True)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror or error}") from error
    return count


def _header(rows: int, columns: int) -> bytes:
    """NumPy pads it to 128 bytes, whatever the shape."""
    about = {"descr": "<f4", "fortran_order": False, "shape": (rows, columns)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), about)
    return header.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@", "'")):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) and math.isfinite(value) else value

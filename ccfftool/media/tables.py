"""Reads a user's CSV file about photos, as spreadsheets save it."""

import csv
from collections.abc import Iterator
from pathlib import Path

from ..errors import CcffError

Row = tuple[int, dict[str, str]]  # its line's number, and its cells by their columns' names


def rows_of(table: Path) -> Iterator[Row]:
    """The rows under the header, which names a `path` column. A title may stand above that."""
    count = 0
    try:
        for number, row in _rows(table):
            if any(row.values()):
                count += 1
                yield number, row
    except (OSError, UnicodeError, csv.Error) as error:
        raise CcffError(f"cannot read {table} as UTF-8 CSV: {error}") from error
    if not count:
        raise CcffError(f"{table} needs rows under a header that names a path column")


def number_in(cell: str) -> float:
    """It may have a decimal comma."""
    return float(cell.replace(",", "."))


def _rows(table: Path) -> Iterator[Row]:
    with table.open(newline="", encoding="utf-8-sig") as file:
        for above, line in enumerate(iter(file.readline, ""), 1):
            for delimiter in ",;\t":
                cells = next(csv.reader([line], delimiter=delimiter), [])
                if "path" in (header := [cell.strip().lower() for cell in cells]):
                    for cells in (reader := csv.reader(file, delimiter=delimiter)):
                        row = dict(zip(header, map(str.strip, cells), strict=False))
                        yield above + reader.line_num, row
                    return

"""What each kind of photo folder says about its photos: who, which sitting, and at what angle."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from ccfftool.errors import CcffError, PhotoError
from ccfftool.evaluation import multipie
from ccfftool.media.inputs import Item, Walker, listed_path, name_roots

Layout = Literal["plain", "people", "multipie", "300wlp"]
_MAT = {"Shape_Para": 199, "Exp_Para": 29, "Tex_Para": 40}


class Label(NamedTuple):
    person: str = ""
    sitting: str = ""  # turned photos are paired with a frontal of their sitting
    turn: float | None = None  # the yaw's size in degrees. Sets differ on its sign
    coefficients: np.ndarray | None = None


def read(inputs: Sequence[Path], layout: Layout) -> Iterator[tuple[Item, Label]]:
    """A CSV file lists its own photos. `layout` is for the folders."""
    tables = [path for path in inputs if path.suffix.lower() == ".csv"]
    for table in tables:
        yield from _listed(table)
    if not (rest := [path for path in inputs if path not in tables]):
        return
    for item in Walker().some(name_roots(rest)):
        try:
            if label := _label(item, layout):
                yield item, label
        except PhotoError as error:
            yield item._replace(content=error), Label()


def _label(item: Item, layout: Layout) -> Label | None:
    """None for a photo that is not to be trained on."""
    if layout == "plain" or not isinstance(item.content, str):
        return Label()
    path = Path(item.content)
    if layout == "people":
        if not (person := os.path.dirname(item.source)):
            raise PhotoError("it is not in a person's folder")
        return Label(person, person)
    if layout == "multipie":
        if not (shot := multipie.parse(path.stem)):
            raise PhotoError("its name is not like Multi-PIE's 001_01_01_051_07")
        if shot.person > multipie.LAST_TRAINING or shot.turn is None:
            return None
        return Label(
            str(shot.person),
            f"{shot.person} {shot.session} {shot.recording} {shot.light}",
            shot.turn,
        )
    try:
        stored = loadmat(path.with_suffix(".mat"))
        values = np.concatenate([stored[key].reshape(-1)[:count] for key, count in _MAT.items()])
        turn = abs(float(np.degrees(stored["Pose_Para"].reshape(-1)[1])))
    except (OSError, KeyError, ValueError, MatReadError) as error:
        raise PhotoError(f"cannot read its .mat file: {error}") from error
    if len(values) != sum(_MAT.values()):
        raise PhotoError("its .mat file has too few coefficients")
    # AFW_134212_1_3 is the fourth angle of a face in AFW, and AFW_Flip holds its mirror image.
    return Label("", re.sub(r"_\d+\.\w+$", "", item.source), turn, values.astype(float))


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header, each with its line's number. A title may stand above that."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        for above, line in enumerate(iter(file.readline, ""), 1):
            for delimiter in ",;\t":
                cells = next(csv.reader([line], delimiter=delimiter), [])
                if "path" in (header := [cell.strip().lower() for cell in cells]):
                    for cells in (reader := csv.reader(file, delimiter=delimiter)):
                        row = dict(zip(header, map(str.strip, cells), strict=False))
                        yield above + reader.line_num, row
                    return


def _listed(table: Path) -> Iterator[tuple[Item, Label]]:
    try:
        rows = list(_rows(table))
    except (OSError, UnicodeError, csv.Error) as error:
        raise CcffError(f"cannot read {table} as UTF-8 CSV: {error}") from error
    if not rows:
        raise CcffError(f"{table} needs rows under a header that names a path column")
    for number, row in rows:
        if not any(row.values()):
            continue
        try:
            turn = abs(float(row["yaw"].replace(",", "."))) if row.get("yaw") else None
            if not row.get("path") or (turn is not None and not turn <= 120):
                raise ValueError
        except ValueError:
            raise CcffError(
                f"{table}, row {number}: it needs a path, and any yaw within 120 degrees"
            ) from None
        person, sitting = row.get("person", ""), row.get("sitting", "")
        path = listed_path(table.parent.absolute(), row["path"])
        for item in Walker().given(row["path"].replace("\\", "/"), path):
            yield item, Label(person, sitting and f"{person}/{sitting}", turn)

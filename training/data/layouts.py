"""What each kind of photo folder says about its photos: who, which sitting, and at what angle."""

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
from ccfftool.media.tables import number_in, rows_of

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


def _listed(table: Path) -> Iterator[tuple[Item, Label]]:
    for number, row in list(rows_of(table)):
        try:
            turn = abs(number_in(row["yaw"])) if row.get("yaw") else None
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

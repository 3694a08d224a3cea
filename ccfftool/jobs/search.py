"""`search`: the faces in a run that are nearest to the face in a photo."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..errors import CcffError
from ..files import atomic
from ..frontalizer import Frontalizer
from ..media import views
from ..models import cards
from ..results import Face, Settings
from ..runs.manifest import vectors_of
from ..runs.opening import read_run
from ..runs.record import check_not_outdated
from ..runs.stores import view_reader

Row = dict[str, Any]
_COLUMNS = ("source", "frame", "time", "track", "face", "output")
ACROSS, MOST_SHOWN = 8, 255


def nearest(folder: Path, photo: Path, top: int, embedder: str) -> tuple[Face, list[Row]]:
    """The photo's largest face, and the run's rows by falling `cosine`."""
    record, manifest = read_run(folder)
    digest = cards.find("embedder", embedder).digest()
    check_not_outdated(folder, record["models"], {"embedder": digest})
    if digest != record["models"]["embedder"]:
        raise CcffError(
            f"{folder} was made with another embedder than {embedder}, and their embeddings cannot "
            "be compared. Give the run's own as --embedder."
        )
    if photo.is_dir():
        raise CcffError(f"{photo} is a folder: give one photo")
    probe = next(
        Frontalizer(Settings("largest", embedder=embedder), backend="cpu").faces(photo), None
    )
    if probe is None:
        raise CcffError(f"no face was found in {photo}")
    best: list[Row] = []
    for table in manifest.tables("embedding", *_COLUMNS):
        if len(faces := table.filter(table["output"].is_valid())):
            order = (cosines := vectors_of(faces) @ probe.embedding).argsort()[::-1][:top]
            rows = faces.select(_COLUMNS).take(order).to_pylist()
            best += [
                row | {"cosine": float(cosines[n])} for row, n in zip(rows, order, strict=True)
            ]
            best = sorted(best, key=lambda row: -row["cosine"])[:top]
    return probe, best


def write_sheet(path: Path, folder: Path, probe: Face, rows: list[Row]) -> None:
    """The probe's view, then each match's, with its rank and cosine."""
    if os.path.lexists(path) and not views.is_view(path):
        raise CcffError(f"{path} exists, and is not a picture of ccfftool's")
    rows, read = rows[:MOST_SHOWN], view_reader(folder)
    sheet = Image.new(
        "RGB", (128 * min(ACROSS, len(rows) + 1), 146 * (len(rows) // ACROSS + 1)), "white"
    )
    for n, row in enumerate([None, *rows]):
        x, y = 128 * (n % ACROSS), 146 * (n // ACROSS)
        with suppress(OSError):
            sheet.paste(
                Image.fromarray(read(row["output"]) if row else probe.view).resize((128, 128)),
                (x, y),
            )
        ImageDraw.Draw(sheet).text(
            (x + 3, y + 129), f"{n}: {row['cosine']:.3f}" if row else "probe", "black", font_size=13
        )
    try:
        with atomic(path) as draft:
            draft.write_bytes(
                views.encode(np.asarray(sheet), "png" if path.suffix.lower() == ".png" else "jpg")
            )
    except OSError as error:
        raise CcffError(f"cannot write {path}: {error.strerror}") from error

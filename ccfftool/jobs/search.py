"""`search`: the faces in a run that are nearest to a person's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from ..errors import CcffError
from ..files import PathLike, atomic
from ..frontalizer import Frontalizer
from ..media import views
from ..models import cards
from ..results import NONE, Face, Settings
from ..runs import sources
from ..runs.manifest import vectors_of
from ..runs.opening import read_run
from ..runs.record import check_not_outdated

_COLUMNS = (*sources.COLUMNS, "time", "track", "face", "output")
TOP, ACROSS, MOST_SHOWN = 10, 8, 256
TILE, CAPTION = 128, 18


@dataclass(frozen=True, slots=True)
class Match:
    """A face of a run. The fields after `cosine` are its row's."""

    cosine: float
    source: str
    frame: int | None
    time: float | None
    track: int | None
    face: int
    output: str
    _row: dict[str, Any] = field(repr=False, compare=False)


def search(
    folder: PathLike,
    photos: PathLike | Iterable[PathLike],
    *,
    top: int | None = None,
    min_score: float | None = None,
    sheet: PathLike | None = None,
    embedder: PathLike = "builtin",
) -> list[Match]:
    """The faces nearest to the mean of each photo's largest face, by falling cosine.

    Without `top`, these are all that reach `min_score`, or without either the nearest ten.
    """
    if top is not None and top < 1:
        raise ValueError(f"top must be 1 or more, not {top}")
    record, manifest = read_run(folder := Path(folder))
    digest = cards.find("embedder", embedder).digest()
    check_not_outdated(folder, record["models"], {"embedder": digest})
    if digest != record["models"]["embedder"]:
        raise CcffError(
            f"{folder} was made with another embedder than {embedder}, and their embeddings cannot "
            "be compared. Give the run's own as --embedder."
        )
    if sheet and os.path.lexists(sheet) and not views.is_view(Path(sheet)):
        raise CcffError(f"{sheet} exists, and is not a picture of ccfftool's")
    probes = _probes([photos] if isinstance(photos, str | os.PathLike) else list(photos), embedder)
    wanted = np.sum([probe.embedding for probe in probes], 0)
    wanted /= np.linalg.norm(wanted)

    top, found = top or (TOP if min_score is None else None), []
    for table in manifest.tables("embedding", *_COLUMNS):
        if len(faces := table.filter(table["output"].is_valid())):
            order = (cosines := vectors_of(faces) @ wanted).argsort()[::-1][:top]
            order = order if min_score is None else order[cosines[order] >= min_score]
            rows = faces.select(_COLUMNS).take(order)
            found.append(rows.append_column("cosine", pa.array(cosines[order])))
    best = pa.concat_tables(found).sort_by([("cosine", "descending")])[:top] if found else None
    names = ("cosine", "source", "frame", "time", "track", "face", "output")
    matches = [
        Match(**{name: row[name] for name in names}, _row=row)
        for row in (best.to_pylist() if best else ())
    ]
    if sheet:
        _write_sheet(Path(sheet), probes, matches, sources.roots_of(folder, record))
    return matches


def _probes(photos: list[PathLike], embedder: PathLike) -> list[Face]:
    if not photos:
        raise ValueError("give at least one photo")
    settings = Settings("largest", generator=NONE, embedder=embedder)
    frontalizer, probes = Frontalizer(settings, backend="cpu"), []
    for photo in photos:
        if os.path.isdir(photo):
            raise CcffError(f"{photo} is a folder: give the photos themselves")
        if (face := next(frontalizer.faces(photo), None)) is None:
            raise CcffError(f"no face was found in {photo}")
        probes.append(face)
    return probes


def _write_sheet(
    path: Path, probes: list[Face], matches: list[Match], roots: dict[str, Path]
) -> None:
    """Faces as they were photographed, since a synthetic view cannot confirm a match."""
    from PIL import ImageDraw  # it is slow to import

    matches = matches[:MOST_SHOWN]
    crops = sources.crops_of([match._row for match in matches], roots)
    tiles: list[tuple[str, np.ndarray | None]] = [("probe", probe.view) for probe in probes]
    tiles += [(f"{n + 1}: {match.cosine:.3f}", crops.get(n)) for n, match in enumerate(matches)]
    size = TILE * min(ACROSS, len(tiles)), (TILE + CAPTION) * -(-len(tiles) // ACROSS)
    draw = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
    for n, (caption, pixels) in enumerate(tiles):
        x, y = TILE * (n % ACROSS), (TILE + CAPTION) * (n // ACROSS)
        if pixels is not None:
            sheet.paste(Image.fromarray(pixels), (x, y))
        else:
            draw.text((x + 28, y + 56), "not at hand", "grey", font_size=13)
        draw.text((x + 3, y + TILE + 1), caption, "black", font_size=13)
    try:
        with atomic(path) as draft:
            format: views.Format = "png" if path.suffix.lower() == ".png" else "jpg"
            draft.write_bytes(views.encode(np.asarray(sheet), format, synthetic=False))
    except OSError as error:
        raise CcffError(f"cannot write {path}: {error.strerror}") from error

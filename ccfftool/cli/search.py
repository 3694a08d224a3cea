from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options
from .console import printable


def search(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    photo: Annotated[Path, Argument(help="Its largest face is searched for.", readable=False)],
    top: Annotated[int, Option(min=1, help="How many faces to list.")] = 10,
    sheet: Annotated[Path | None, Option(help="Also write their views as this picture.")] = None,
    embedder: options.Embedder = "builtin",
) -> None:
    """List the faces in a run that are nearest to a photo's, with their cosines."""
    from ..jobs.search import nearest, write_sheet

    probe, rows = nearest(folder, photo, top, embedder)
    for row in rows:
        place = (
            f"face {row['face']}"
            if row["frame"] is None
            else f"frame {row['frame']}, track {row['track']}"
        )
        names = (printable(row[key]).replace("\n", "\\n") for key in ("source", "output"))
        print(f"{row['cosine']:.3f}", next(names), place, next(names), sep="\t")
    if sheet:
        write_sheet(sheet, folder, probe, rows)

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..jobs import search as job
from . import options
from .console import printable


def search(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    photos: Annotated[
        list[Path],
        Argument(help="Photos of one person. The largest face of each is taken.", readable=False),
    ],
    top: Annotated[
        int | None,
        Option(min=1, help="How many faces to list.", show_default="10, or all with --min-score"),
    ] = None,
    min_score: Annotated[
        float | None, Option(min=-1, max=1, help="The lowest cosine to list.")
    ] = None,
    sheet: Annotated[Path | None, Option(help="Also show them, in this picture.")] = None,
    embedder: options.Embedder = "builtin",
) -> None:
    """List the faces in a run that are nearest to a person's, with their cosines."""
    matches = job.search(
        folder, photos, top=top, min_score=min_score, sheet=sheet, embedder=embedder
    )
    for match in matches:
        in_photo = match.frame is None
        place = f"face {match.face}" if in_photo else f"frame {match.frame}, track {match.track}"
        source, output = (printable(n).replace("\n", "\\n") for n in (match.source, match.output))
        print(f"{match.cosine:.3f}", source, place, output, sep="\t")

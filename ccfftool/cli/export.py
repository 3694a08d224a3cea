from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..jobs import export as exporting
from .console import count, say


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    out: Annotated[
        Path | None, Option(help="The folder for the two files.", show_default="DIR/export")
    ] = None,
    format: Annotated[exporting.Table, Option(help="The table's format.")] = "csv",
) -> None:
    """Write a run's embeddings as embeddings.npy, with a table that has a row for each."""
    faces = exporting.export(folder, out := out or folder / "export", format)
    say(f"{count(faces, 'face')} in {out / 'embeddings.npy'} and {out / f'faces.{format}'}")

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from . import options
from .console import say_failure, say_summary


def rotate(
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The folder for the pictures.")],
    yaw: Annotated[
        str, Option(help="Degrees toward the picture's right, from -90 to 90.")
    ] = "15,30,45",
    faces: options.Faces = "all",
    generator: Annotated[str, Option(help="builtin, or a ccff-gan run.")] = "builtin",
    format: options.PictureFormat = "jpg",
) -> None:
    """Write each face turned to the chosen angles."""
    from ..jobs import rotate

    yaws = tuple(dict.fromkeys(options.numbers(yaw, float, -90, 90, "--yaw")))
    summary = rotate.rotate(inputs, out, yaws, faces, generator, format, say_failure)
    say_summary(summary, str(out))
    raise typer.Exit(1 if summary.errors else 0)

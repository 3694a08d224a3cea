from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ..errors import needs
from ..results import Selection
from .console import count, say, say_failure, say_summary


def prepare(
    inputs: Annotated[
        list[Path],
        Argument(help="Photos, folders of them, and CSV files that list them.", readable=False),
    ],
    out: Annotated[Path, Option(help="A new folder for the training set.")],
    layout: Annotated[
        Literal["plain", "people", "multipie", "300wlp"],
        Option(help="What the folders' names say. `people` is a folder for each person."),
    ] = "plain",
    faces: Annotated[
        Selection | None,
        Option(help="Which faces to keep.", show_default="all, or central if labelled"),
    ] = None,
    cap: Annotated[
        int, Option(min=1, help="The most faces in each 15 degree bin of yaw.")
    ] = 15_000,
) -> None:
    """Make a training set from photos."""
    with needs("train"):
        from ccfftool.training.prepare import PREVIEW, prepare

    made = prepare(inputs, out, layout, faces, cap, say_failure)
    say_summary(made.summary, str(out))
    say("Kept by yaw: " + ", ".join(f"{yaw:+}: {n:,}" for yaw, n in made.bins.items() if n))
    say(
        f"{count(made.frontals, 'frontal')} to profile into pairs, "
        f"{count(made.real_pairs, 'real pair')}, "
        f"{count(made.people, 'name')}. {out / PREVIEW} shows some pairs."
    )
    raise typer.Exit(1 if made.summary.errors else 0)

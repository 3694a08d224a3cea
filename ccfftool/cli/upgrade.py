from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..frontalizer import Frontalizer
from . import options
from .console import Reporter, count, say, say_summary

Model = Annotated[
    str | None,
    Option(help="The model to use from now on.", show_default="today's, if the run's was built in"),
]


def upgrade(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    detector: Model = None,
    generator: Model = None,
    embedder: Model = None,
    boxes: Annotated[Path | None, Option(help="The file that the run was made with.")] = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
) -> None:
    """Bring an earlier release's run up to today's format and built-in models, in place."""
    from ..jobs.upgrade import settings_for, upgrade

    try:
        settings = settings_for(
            folder, {"detector": detector, "generator": generator, "embedder": embedder}, boxes
        )
        frontalizer = Frontalizer(settings, backend=backend, workers=workers)
        with Reporter() as reporter:
            done = upgrade(frontalizer, folder, reporter)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    if not done.changed:
        say(f"{folder} is up to date")
        return
    say_summary(done.summary, str(folder), ": the manifest gives each cause")
    if done.from_views:
        say(f"{count(done.from_views, 'face')} with no source at hand, embedded from the view")
    raise typer.Exit(1 if done.summary.errors else 0)

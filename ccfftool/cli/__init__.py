"""The command line. Each module here is one command, and imports what it needs when it runs."""

import sys
import warnings

import typer

from ..errors import CcffError
from . import (
    bench,
    build_engine,
    doctor,
    evaluate,
    export,
    frontalize,
    people,
    prepare,
    rotate,
    search,
    train,
    upgrade,
)
from .console import say, show_notes

app = typer.Typer(
    help="Turn every face in photos and video to the front, with a pose and an embedding.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
)
for command in (
    frontalize.frontalize,
    export.export,
    people.people,
    search.search,
    upgrade.upgrade,
    rotate.rotate,
    build_engine.build_engine,
    prepare.prepare,
    train.train,
    evaluate.evaluate,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    # Pillow's remarks on odd metadata and large images are not the user's concern.
    warnings.filterwarnings("ignore", module="PIL")
    show_notes()
    try:
        app(prog_name="ccfftool")
    except CcffError as error:
        say(f"Error: {error}", "red")
        sys.exit(1)

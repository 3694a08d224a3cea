"""The command line."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from .console import Reporter, say, say_summary
from .errors import CcffError
from .job import write_run
from .pipeline import BackendName, Frontalizer
from .results import SMALLEST_FACE, Selection, Settings
from .views import Format

app = typer.Typer(
    help="Turn every face in a batch of photos to the front, with a pose and an embedding.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def frontalize(
    inputs: Annotated[list[Path], Argument(help="Photos, and folders of them.", readable=False)],
    out: Annotated[Path, Option(help="The run folder. The same command resumes it.")],
    faces: Annotated[Selection, Option(help="Which faces of each photo to keep.")] = "all",
    min_face: Annotated[
        int | None,
        Option(
            min=SMALLEST_FACE,
            help="The smallest face height to find, in pixels.",
            show_default="32, or a fiftieth of the long side if more",
        ),
    ] = None,
    format: Annotated[Format, Option(help="The views' file format.")] = "jpg",
    detector: Annotated[str, Option(help="builtin, yunet or a model folder.")] = "builtin",
    generator: Annotated[str, Option(help="builtin or a model folder.")] = "builtin",
    embedder: Annotated[
        str, Option(help="builtin, sface, a model folder, or an InsightFace-style .onnx file.")
    ] = "builtin",
    backend: Annotated[BackendName, Option(help="What runs the models.")] = "auto",
    workers: Annotated[
        int | None, Option(min=1, help="Threads to use.", show_default="one for each core")
    ] = None,
) -> None:
    """Write a frontal view of each face, and a manifest of poses and embeddings."""
    # Pillow's remarks on odd metadata and large images are not the user's concern.
    warnings.filterwarnings("ignore", module="PIL")
    try:
        settings = Settings(faces, min_face, detector, generator, embedder)
        frontalizer = Frontalizer(settings, backend=backend, workers=workers)
        say(f"Back end: {frontalizer.backend}, workers: {frontalizer.workers}")
        with Reporter() as reporter:
            summary = write_run(frontalizer, inputs, out, format=format, progress=reporter)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    say_summary(summary, str(out))
    raise typer.Exit(1 if summary.errors else 0)


@app.command()
def train(
    method: Literal["detector", "embedder", "flow", "generator"],
    data: Annotated[Path, Option(help="The training set.")],
    out: Annotated[Path, Option(help="The run's folder. The same command resumes it.")],
    steps: Annotated[int | None, Option(min=1, show_default="the recipe's")] = None,
    batch: Annotated[int | None, Option(min=4, show_default="the recipe's")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    init: Annotated[Path | None, Option(help="A model folder to start from.")] = None,
    teacher: Annotated[Path | None, Option(help="The recogniser to learn from.")] = None,
) -> None:
    """Train one of the built-in models. The finished run is a model folder."""
    try:
        from ccfftool.training import recipes, trainer
    except ModuleNotFoundError as error:
        raise CcffError(f"training needs {error.name}: install the [train] extra") from error
    settings = trainer.Settings(method, data, steps, batch, seed, init, teacher)
    trainer.train(recipes.RECIPES[method], settings, out)


def main() -> None:
    try:
        app(prog_name="ccfftool")
    except CcffError as error:
        say(f"Error: {error}", "red")
        sys.exit(1)

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ..frontalizer import Frontalizer
from ..job import run_job
from ..results import SMALLEST_FACE, Settings
from . import options
from .console import Reporter, say, say_summary


def frontalize(
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The run folder. The same command resumes it.")],
    faces: options.Faces = "all",
    min_face: Annotated[
        int | None,
        Option(
            min=SMALLEST_FACE,
            help="The smallest face height to find, in pixels.",
            show_default="32, or a fiftieth of the long side if more",
        ),
    ] = None,
    size: Annotated[
        Literal["128", "256", "512"], Option(help="The views' side, in pixels.")
    ] = "128",
    masks: Annotated[bool, Option("--masks", help="Also save which pixels were invented.")] = False,
    format: options.PictureFormat = "jpg",
    detector: options.Detector = "builtin",
    generator: options.Generator = "builtin",
    embedder: options.Embedder = "builtin",
    backend: options.Backend = "auto",
    devices: Annotated[
        str | None, Option(help="The GPUs to use, as in 0,1.", show_default="0")
    ] = None,
    workers: options.Workers = None,
) -> None:
    """Write a frontal view of each face, and a manifest of poses and embeddings."""
    gpus = options.numbers(devices, int, 0, 255, "--devices") if devices is not None else None
    if gpus and backend == "cpu":
        raise typer.BadParameter("the cpu back end uses no GPU", param_hint="--devices")
    try:
        settings = Settings(faces, min_face, detector, generator, embedder, int(size), masks)
        frontalizer = Frontalizer(settings, backend=backend, workers=workers, devices=gpus)
        with Reporter() as reporter:
            summary = run_job(frontalizer, inputs, out, format, reporter)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    say_summary(summary, str(out), ": the manifest gives each cause")
    raise typer.Exit(1 if summary.errors else 0)

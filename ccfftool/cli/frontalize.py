import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ..frontalizer import Frontalizer
from ..jobs.frontalize import write_run
from ..results import SMALLEST_FACE, Settings
from . import options
from .console import Reporter, say, say_summary


def frontalize(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="Photos, videos, archives, folders of them, and .txt lists of paths.",
            readable=False,
        ),
    ],
    out: Annotated[Path, Option(help="The run folder. The same command resumes it.")],
    faces: options.Faces = "all",
    min_face: Annotated[
        int | None,
        Option(
            min=SMALLEST_FACE,
            help="The smallest face height to find, in pixels.",
            show_default="32, or more in a large picture",
            rich_help_panel="Faces",
        ),
    ] = None,
    size: Annotated[
        Literal["128", "256", "512"],
        Option(help="The views' side, in pixels.", rich_help_panel="Output"),
    ] = "128",
    masks: Annotated[
        bool,
        Option("--masks", help="Also save which pixels were invented.", rich_help_panel="Output"),
    ] = False,
    format: options.PictureFormat = "jpg",
    tar: Annotated[
        bool,
        Option("--tar", help="Keep the views in WebDataset tar shards.", rich_help_panel="Output"),
    ] = False,
    every: Annotated[
        int, Option(min=1, help="Take one frame in this many.", rich_help_panel="Video")
    ] = 1,
    best_per_track: Annotated[
        bool,
        Option(
            "--best-per-track",
            help="Keep one view and a fused embedding for each track.",
            rich_help_panel="Video",
        ),
    ] = False,
    video_out: Annotated[
        bool,
        Option(
            "--video-out",
            help="Also write a frontal clip of each track.",
            rich_help_panel="Video",
        ),
    ] = False,
    detector: options.Detector = "builtin",
    generator: options.Generator = "builtin",
    embedder: options.Embedder = "builtin",
    backend: options.Backend = "auto",
    devices: Annotated[
        str | None,
        Option(help="The GPUs to use, as in 0,1.", show_default="0", rich_help_panel="Hardware"),
    ] = None,
    workers: options.Workers = None,
    shard: Annotated[
        str,
        Option(metavar="I/N", help="Do only this share of the inputs.", rich_help_panel="Hardware"),
    ] = "0/1",
    ray: Annotated[
        bool,
        Option(
            "--ray",
            help="Spread the photos over a running Ray cluster.",
            rich_help_panel="Hardware",
        ),
    ] = False,
) -> None:
    """Write a frontal view of each face, and a manifest of poses and embeddings.

    Example: ccfftool frontalize ./gallery --out ./frontal
    """
    gpus = options.numbers(devices, int, 0, 255, "--devices") if devices is not None else None
    if gpus and (backend == "cpu" or ray):
        raise typer.BadParameter(
            "it is not for the cpu back end, or for Ray", param_hint="--devices"
        )
    if video_out and best_per_track:
        raise typer.BadParameter(
            "it needs the views that --best-per-track leaves out", param_hint="--video-out"
        )
    if not (part := re.fullmatch(r"(\d+)/([1-9]\d*)", shard)) or int(part[1]) > int(part[2]):
        raise typer.BadParameter(
            "give I/N, with I from 0 to N - 1, or from 1 to N", param_hint="--shard"
        )
    try:
        settings = Settings(
            faces=faces,
            min_face=min_face,
            detector=detector,
            generator=generator,
            embedder=embedder,
            size=int(size),
            masks=masks,
            every=every,
            best_per_track=best_per_track,
        )
        frontalizer = Frontalizer(settings, backend=backend, workers=workers, devices=gpus, ray=ray)
        with Reporter() as reporter:
            summary = write_run(
                frontalizer,
                inputs,
                out,
                format=format,
                tar=tar,
                video_out=video_out,
                shard=(int(part[1]), int(part[2])),
                progress=reporter,
                progress_faces=False,
            )
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    say_summary(summary, str(out), ": the manifest gives each cause")
    raise typer.Exit(1 if summary.errors else 0)

import math
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..frontalizer import Frontalizer
from ..jobs.frontalize import write_run
from ..results import (
    LARGEST_SIZE,
    LONGEST_MIN_TRACK,
    NONE,
    SMALLEST_FACE,
    SMALLEST_SIZE,
    Settings,
    TemplateName,
)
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
    boxes: Annotated[
        Path | None,
        Option(help="Your own faces, as CSV: path, x1, y1, x2, y2.", rich_help_panel="Faces"),
    ] = None,
    min_quality: Annotated[
        float,
        Option(min=0, max=1, help="Leave out faces of lower quality.", rich_help_panel="Faces"),
    ] = 0,
    max_yaw: Annotated[
        float,
        Option(
            min=0,
            max=180,
            help="Leave out faces turned further, in degrees.",
            rich_help_panel="Faces",
        ),
    ] = 180,
    template: Annotated[
        TemplateName, Option(help="The framing.", rich_help_panel="Output")
    ] = "view",
    size: Annotated[
        int | None,
        Option(
            min=SMALLEST_SIZE,
            max=LARGEST_SIZE,
            help="The views' side, in pixels.",
            show_default="the template's",
            rich_help_panel="Output",
        ),
    ] = None,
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
    min_track: Annotated[
        int,
        Option(
            min=1,
            max=LONGEST_MIN_TRACK,
            help="Leave out tracks with fewer frames.",
            rich_help_panel="Video",
        ),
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
            help="Also write a clip of each track, with its sound.",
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
            help="Spread the inputs over a running Ray cluster.",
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
    if boxes and detector == NONE:
        raise typer.BadParameter("it cannot go with --detector none", param_hint="--boxes")
    if math.isnan(min_quality + max_yaw):
        raise typer.BadParameter("give a number", param_hint="--min-quality or --max-yaw")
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
            size=size or 0,
            masks=masks,
            every=every,
            best_per_track=best_per_track,
            template=template,
            boxes=boxes,
            min_quality=min_quality,
            max_yaw=max_yaw,
            min_track=min_track,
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

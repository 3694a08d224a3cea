import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ..frontalizer import Frontalizer
from ..job import Output, run_job
from ..results import SMALLEST_FACE, Settings
from . import options
from .console import Reporter, say, say_summary


def frontalize(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="Photos, videos, tar shards, folders of them, and .txt lists of paths.",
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
        ),
    ] = None,
    size: Annotated[
        Literal["128", "256", "512"], Option(help="The views' side, in pixels.")
    ] = "128",
    masks: Annotated[bool, Option("--masks", help="Also save which pixels were invented.")] = False,
    format: options.PictureFormat = "jpg",
    tar: Annotated[bool, Option("--tar", help="Keep the views in WebDataset tar shards.")] = False,
    every: Annotated[int, Option(min=1, help="Video: take one frame in this many.")] = 1,
    best_per_track: Annotated[
        bool,
        Option(
            "--best-per-track", help="Video: keep one view and a fused embedding for each track."
        ),
    ] = False,
    video_out: Annotated[
        bool, Option("--video-out", help="Video: also write a frontal clip of each track.")
    ] = False,
    detector: options.Detector = "builtin",
    generator: options.Generator = "builtin",
    embedder: options.Embedder = "builtin",
    backend: options.Backend = "auto",
    devices: Annotated[
        str | None, Option(help="The GPUs to use, as in 0,1.", show_default="0")
    ] = None,
    workers: options.Workers = None,
    shard: Annotated[str, Option(metavar="I/N", help="Do only this share of the inputs.")] = "0/1",
    ray: Annotated[
        bool, Option("--ray", help="Spread the photos over a running Ray cluster.")
    ] = False,
) -> None:
    """Write a frontal view of each face, and a manifest of poses and embeddings."""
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
            faces, min_face, detector, generator, embedder, int(size), masks, every, best_per_track
        )
        frontalizer = Frontalizer(
            settings, backend="cpu" if ray else backend, workers=workers, devices=gpus
        )
        if ray:
            with options.needs("ray"):
                from ..cluster import Cluster

            frontalizer.crew = Cluster(frontalizer, backend, workers)
        with Reporter() as reporter:
            summary = run_job(
                frontalizer,
                inputs,
                out,
                Output(format, tar, video_out),
                (int(part[1]), int(part[2])),
                reporter,
                whole=False,
            )
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    say_summary(summary, str(out), ": the manifest gives each cause")
    raise typer.Exit(1 if summary.errors else 0)

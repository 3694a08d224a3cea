from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ..errors import needs
from . import options
from .console import say

Method = Literal["ccff-gan", "ff-gan", "recogniser", "detector", "embedder", "flow", "generator"]


def train(
    method: Method,
    data: Annotated[Path, Option(help="The training set.")],
    out: Annotated[Path, Option(help="The run's folder. The same command resumes it.")],
    steps: Annotated[int | None, Option(min=1, show_default="the method's")] = None,
    batch: Annotated[
        int | None, Option(min=2, help="For each process.", show_default="the method's")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    init: Annotated[Path | None, Option(help="A finished run to start from.")] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    workers: Annotated[
        int | None,
        Option(
            min=0, help="Processes that make samples.", show_default="the spare cores, with a GPU"
        ),
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 250,
    width: Annotated[
        int | None, Option(min=4, help="Filters in the first layer.", show_default="the paper's")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0, help="The learning rate.", show_default="the paper's")
    ] = None,
    recogniser: Annotated[
        str | None,
        Option(
            help="Papers: builtin, or a recogniser's run, for the losses.", show_default="builtin"
        ),
    ] = None,
    without: Annotated[str | None, Option(help="Papers: losses to leave out, as in cc,ip.")] = None,
    paired_only: Annotated[
        bool, Option("--paired-only", help="ccff-gan: the paper's baseline.")
    ] = False,
    pose_code: Annotated[
        Literal["bins", "continuous"] | None, Option(help="ccff-gan.", show_default="bins")
    ] = None,
    schedule: Annotated[
        Literal["wild", "multipie"] | None, Option(help="ff-gan.", show_default="wild")
    ] = None,
    stages: Annotated[
        str | None, Option(help="ff-gan: each stage's epochs.", show_default="20,20,10")
    ] = None,
    coefficients: Annotated[
        str | None,
        Option(
            help="ff-gan: of shape, expression and texture, as in 199,29,40.", show_default="all"
        ),
    ] = None,
    face_model: Annotated[
        Path | None, Option(help="ff-gan: a 3D face model's folder.", show_default="builtin")
    ] = None,
    network: Annotated[
        Literal["resnet50", "lightcnn", "casia"] | None,
        Option(help="recogniser.", show_default="resnet50"),
    ] = None,
    teacher: Annotated[
        Path | None, Option(help="detector: YuNet. embedder, generator: a recogniser.")
    ] = None,
    second_teacher: Annotated[Path | None, Option(help="generator: reid-retail-0095.onnx.")] = None,
    perceptual: Annotated[Path | None, Option(help="generator: a ResNet-18's weights.")] = None,
    matte: Annotated[Path | None, Option(help="generator: selfie_segmentation.tflite.")] = None,
) -> None:
    """Train one of the papers' methods, or a built-in model. The run is a model folder."""
    counts = coefficients and options.numbers(coefficients, int, 1, 1404, "--coefficients")
    if counts and len(counts) != 3:
        raise typer.BadParameter("give three counts", param_hint="--coefficients")
    chosen = {
        "width": width, "rate": rate, "paired_only": paired_only or None, "pose_code": pose_code,
        "recogniser": recogniser if recogniser in (None, "builtin") else Path(recogniser),
        "without": without and sorted(without.split(",")), "schedule": schedule,
        "stages": stages and options.numbers(stages, float, 0, 1e6, "--stages"),
        "coefficients": counts, "face_model": face_model, "network": network,
        "second_teacher": second_teacher, "perceptual": perceptual, "matte": matte,
    }  # fmt: skip
    with needs("train"):
        from ccfftool.training import recipes
        from ccfftool.training.engine import recipe, trainer

    given = {name: value for name, value in chosen.items() if value is not None}
    settings = recipe.TrainSettings(
        method, data, steps, batch, seed, init, teacher, save_every, device, workers, given
    )
    try:
        trainer.train(recipes.RECIPES[method], settings, out)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None

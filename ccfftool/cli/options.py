"""Arguments and options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from ..backends.choice import BackendName
from ..media.views import Format
from ..results import Selection

Inputs = Annotated[list[Path], Argument(help="Photos, and folders of them.", readable=False)]
Faces = Annotated[
    Selection, Option(help="Which faces of each photo to keep.", rich_help_panel="Faces")
]
PictureFormat = Annotated[
    Format, Option(help="The pictures' file format.", rich_help_panel="Output")
]
Detector = Annotated[
    str,
    Option(
        help="builtin, yunet, a model folder, or none if each input is one face.",
        rich_help_panel="Models",
    ),
]
Generator = Annotated[
    str,
    Option(
        help="builtin, a model folder, a training run, or none to only crop.",
        rich_help_panel="Models",
    ),
]
Embedder = Annotated[
    str,
    Option(
        help="builtin, sface, a model folder, or an InsightFace-style .onnx file.",
        rich_help_panel="Models",
    ),
]
Backend = Annotated[BackendName, Option(help="What runs the models.", rich_help_panel="Hardware")]
Workers = Annotated[
    int | None, Option(min=1, help="Cores to use.", show_default="all", rich_help_panel="Hardware")
]


def numbers[T: (int, float)](
    text: str, kind: Callable[[str], T], low: float, high: float, flag: str
) -> tuple[T, ...]:
    """A list such as 15,30,45."""
    try:
        values = tuple(kind(word) for word in text.split(","))
        if all(low <= value <= high for value in values):
            return values
    except ValueError:
        pass
    raise BadParameter(
        f"give numbers from {low:,g} to {high:,g}, with commas between", param_hint=flag
    )

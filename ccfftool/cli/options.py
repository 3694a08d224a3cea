"""Arguments and options that several commands take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, BadParameter, Option

from ..backends.choice import BackendName
from ..errors import CcffError
from ..results import Selection
from ..views import Format

T = TypeVar("T", int, float)

Inputs = Annotated[list[Path], Argument(help="Photos, and folders of them.", readable=False)]
Faces = Annotated[Selection, Option(help="Which faces of each photo to keep.")]
PictureFormat = Annotated[Format, Option(help="The pictures' file format.")]
Detector = Annotated[str, Option(help="builtin, yunet or a model folder.")]
Generator = Annotated[str, Option(help="builtin, a model folder or a training run.")]
Embedder = Annotated[
    str, Option(help="builtin, sface, a model folder, or an InsightFace-style .onnx file.")
]
Backend = Annotated[BackendName, Option(help="What runs the models.")]
Workers = Annotated[int | None, Option(min=1, help="Cores to use.", show_default="all")]


def numbers(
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


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CcffError(f"this needs {error.name}: install the [{extra}] extra") from error

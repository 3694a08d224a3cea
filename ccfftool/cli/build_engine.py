from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Option

from .. import _kernels
from ..backends.choice import old_driver
from ..errors import CcffError, needs
from ..models import cards
from . import options
from .console import say


def build_engine(
    runtime: Annotated[
        Literal["tensorrt", "rtx"], Option(help="rtx is TensorRT-RTX, which builds with no GPU.")
    ] = "tensorrt",
    out: Annotated[
        Path | None, Option(help="The engines' folder.", show_default="where frontalize looks")
    ] = None,
    detector: options.Detector = "builtin",
    generator: options.Generator = "builtin",
    embedder: options.Embedder = "builtin",
    device: Annotated[int, Option(min=0, help="The GPU to build for.")] = 0,
) -> None:
    """Compile each model to an FP16 engine. `frontalize` builds any that it lacks."""
    names = dict(zip(get_args(cards.Role), (detector, generator, embedder), strict=True))
    chosen = [cards.find(role, name) for role, name in names.items()]
    # TensorRT can crash the process where there is no driver, so look first.
    if runtime == "tensorrt" and device >= _kernels.cuda_devices():
        cause = old_driver() or f"GPU {device} was not found"
        raise CcffError(
            f"TensorRT builds on the GPU that will run it, and {cause}. --runtime rtx needs none"
        )
    with needs("gpu" if runtime == "tensorrt" else "rtx"):
        from ..backends.cuda import Driver
        from ..backends.engines import Compiler
        from ..backends.tensorrt_fp16 import engine_folder

        driver = Driver(device) if runtime == "tensorrt" else None
        compiler = Compiler(runtime, driver.gpu if driver else "", out or engine_folder())
        with driver or nullcontext():
            for model in chosen:
                if model.convention.layout == "yunet":
                    say("YuNet runs in OpenCV, and has no engine")
                elif compiler.path(model).is_file():
                    say(f"The {model.role}'s engine is up to date: {compiler.path(model)}")
                else:
                    compiler.build(model)

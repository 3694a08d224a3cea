"""Builds TensorRT engines, and names their files by all that they depend on."""

import hashlib
import importlib
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from ..errors import Unsupported
from ..files import sha256
from ..models import cache, graphs
from ..models.cards import Model
from . import LARGEST_CANVAS
from .gpu import LIMITS, Shape

Runtime = Literal["tensorrt", "rtx"]
MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
EXTRAS = {"tensorrt": "gpu", "rtx": "rtx"}
Profile = tuple[Shape, Shape, Shape]  # the least, the usual and the most
log = logging.getLogger("ccfftool")


def profiles(model: Model, batch: int | None) -> list[Profile]:
    """A detector has one for each size of canvas, so that none needs memory for a huge batch."""
    if model.role != "detector":
        width, height = model.convention.template.size
        most = LIMITS.faces * (2 if model.role == "embedder" else 1)  # sources and views together
        least, usual, most = (batch,) * 3 if batch else (1, most, most)
        return [((least, 3, height, width), (usual, 3, height, width), (most, 3, height, width))]
    sides = [side for n in range(6, 16) if (side := 1 << n) <= LARGEST_CANVAS]
    largest = [(batch or LIMITS.canvas_pixels // side**2, 3, side, side) for side in sides]
    return [((batch or 1, 3, 32, 32), shape, shape) for shape in largest]


@dataclass(frozen=True)
class Compiler:
    runtime: Runtime
    gpu: str  # its name. TensorRT-RTX's engines are for any RTX card
    folder: Path

    @cached_property
    def trt(self) -> ModuleType:
        try:
            return importlib.import_module(MODULES[self.runtime])
        except ImportError as error:
            raise Unsupported(f"{error}: install the [{EXTRAS[self.runtime]}] extra") from error

    @cached_property
    def logger(self) -> Any:
        return self.trt.Logger(self.trt.Logger.ERROR)

    def path(self, model: Model) -> Path:
        target = "" if self.runtime == "rtx" else self.gpu
        facts = [
            sha256(model.graph),
            graphs.VERSION,
            profiles(model, None),
            self.trt.__version__,
            target,
        ]
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]
        return self.folder / f"{model.role}-{self.runtime}-{key}.engine"

    def build(self, model: Model) -> Path:
        """Write the model's engine, whether or not there is one."""
        trt, path = self.trt, self.path(model)
        log.info("Building the %s's engine: %s", model.role, path)
        graph = graphs.to_fp16(graphs.read(model.graph))
        builder = trt.Builder(self.logger)
        network = builder.create_network(0)  # strongly typed: the graph says what is FP16
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse(graph.SerializeToString()):
            # Later errors only follow from the first.
            raise Unsupported(f"TensorRT cannot read {model.graph}: {parser.get_error(0)}")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # it would round the sampling grids as FP16 does
        name, (batch, *_) = graphs.input_of(graph)
        for shapes in profiles(model, batch):
            profile = builder.create_optimization_profile()
            profile.set_shape(name, *shapes)
            config.add_optimization_profile(profile)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise Unsupported(f"TensorRT could not build an engine from {model.graph}")
        cache.store(path, bytes(engine))
        return path

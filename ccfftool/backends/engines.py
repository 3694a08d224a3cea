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
SMALL_BATCH = 16  # times smaller than a full one
log = logging.getLogger("ccfftool")


def profiles(model: Model, batch: int | None) -> list[Profile]:
    """The smallest come first. `batch` is the graph's own, if that is fixed.

    A context may want the scratch memory of its profile's largest shape. So each size of input has
    its own profiles: one for full batches, and one for small ones, as after running out of memory.
    """
    if model.role == "detector":
        sides = [side for n in range(6, 16) if (side := 1 << n) <= LARGEST_CANVAS]
        full, least = {(side, side): LIMITS.canvas_pixels // side**2 for side in sides}, (32, 32)
    else:
        least = model.convention.template.size[::-1]
        # An embedder takes the sources and the views together.
        full = {least: LIMITS.faces * (2 if model.role == "embedder" else 1)}
    largest = [
        (batch or max(1, count // share), 3, *size)
        for share in ((1,) if batch else (SMALL_BATCH, 1))
        for size, count in full.items()
    ]
    return [((batch or 1, 3, *least), shape, shape) for shape in largest]


@dataclass(frozen=True)
class Compiler:
    runtime: Runtime
    gpu: str  # its name
    folder: Path
    turing: bool = False  # TensorRT-RTX has one engine for these cards, and one for all later ones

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
        target = self.turing if self.runtime == "rtx" else self.gpu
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
        if self.runtime == "rtx":
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no graph can be recorded
            if self.turing:
                config.num_compute_capabilities = 1
                config.set_compute_capability(trt.ComputeCapability.SM75, 0)
        name, (batch, *_) = graphs.input_of(graph)
        for shapes in profiles(model, batch):
            profile = builder.create_optimization_profile()
            profile.set_shape(name, *shapes)
            config.add_optimization_profile(profile)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise Unsupported(f"TensorRT could not build an engine from {model.graph}")
        cache.store(path, bytes(engine))
        return path

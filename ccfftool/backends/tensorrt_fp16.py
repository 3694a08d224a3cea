"""The `tensorrt` back end: FP16 engines, on TensorRT or TensorRT-RTX, on the GPU pipeline."""

import os
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CcffError, Unsupported
from ..files import sha256
from ..models import cache
from ..models.cards import Model
from .device import DeviceArray, GpuStream
from .engines import MODULES, Compiler, Runtime
from .gpu import Call, Engine, GpuBackend, Place, Shape


def engine_folder() -> Path:
    return Path(os.environ.get("CCFFTOOL_ENGINES") or cache.folder() / "engines")


def installed_runtime() -> Runtime:
    return "rtx" if find_spec(MODULES["rtx"]) and not find_spec(MODULES["tensorrt"]) else "tensorrt"


class TensorRtBackend(GpuBackend):
    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(installed_runtime(), self.driver.gpu, engine_folder(), self.driver.turing)

    @cached_property
    def _runtime(self) -> Any:
        return self.compiler.trt.Runtime(self.compiler.logger)

    @property
    def name(self) -> str:  # type: ignore[override]
        trt = self.compiler.trt
        return f"tensorrt ({trt.__name__} {trt.__version__}, FP16, {self.driver.gpu})"

    def fingerprint(self, model: Model) -> str:
        return sha256(self.compiler.path(model))

    def engine(self, model: Model) -> Engine:
        path = self.compiler.path(model)
        engine = (
            self._runtime.deserialize_cuda_engine(path.read_bytes()) if path.is_file() else None
        )
        if engine is None:
            engine = self._runtime.deserialize_cuda_engine(self.compiler.build(model).read_bytes())
        if engine is None:
            raise Unsupported(f"{self.name} cannot load the engine {path}")
        if self.compiler.runtime == "rtx":
            kernels = cache.folder() / "kernels" / f"{path.stem}-{self.driver.ordinal}"
            return RtxEngine(self.compiler.trt, self._runtime, engine, kernels)
        return TensorRtEngine(self.compiler.trt, self._runtime, engine)


class TensorRtEngine(Engine):
    def __init__(self, trt: Any, runtime: Any, engine: Any) -> None:
        self._engine, self._runtime = engine, runtime  # which must outlive it
        self._context_options = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        names = [engine.get_tensor_name(n) for n in range(engine.num_io_tensors)]
        (self._input,) = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name != self._input]
        self._largest = [
            tuple(engine.get_tensor_profile_shape(self._input, n)[2])
            for n in range(engine.num_optimization_profiles)
        ]
        batch = engine.get_tensor_shape(self._input)[0]
        self.fixed_batch = batch if batch > 0 else None

    def prepare(self, shape: Shape, stream: GpuStream) -> Call:
        """A graph is only good while its context keeps its shape, so each shape has a context."""
        fitting = [n for n, most in enumerate(self._largest) if np.less_equal(shape, most).all()]
        _must(bool(fitting), f"has no profile for {shape}")
        context = self._engine.create_execution_context(self._context_options)
        if context is None:
            raise MemoryError("the GPU is out of memory")
        _must(
            context.set_optimization_profile_async(fitting[0], stream.handle), "refused a profile"
        )
        _must(context.set_input_shape(self._input, shape), f"refused the shape {shape}")
        scratch = stream.buffer(
            "scratch", (max(1, context.update_device_memory_size_for_shapes()),), np.uint8
        )
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self._outputs}

        def call(batch: DeviceArray, place: Place) -> None:
            context.set_device_memory(scratch.address, scratch.nbytes)
            for name, array in (
                {self._input: batch} | {n: place(n, s) for n, s in shapes.items()}
            ).items():
                _must(context.set_tensor_address(name, array.address), f"refused the tensor {name}")
            _must(context.execute_async_v3(stream.handle), "failed to run")

        return call


class RtxEngine(TensorRtEngine):
    """TensorRT-RTX compiles kernels as it meets each shape. The file `kernels` keeps them."""

    def __init__(self, trt: Any, runtime: Any, engine: Any, kernels: Path) -> None:
        super().__init__(trt, runtime, engine)
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._context_options)
        # Or a graph could record the slow kernel that stands in until the right one is ready.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._path, self._kernels = kernels, config.create_runtime_cache()
        if kernels.is_file():
            self._kernels.deserialize(kernels.read_bytes())  # it ignores another machine's
        config.set_runtime_cache(self._kernels)
        self._context_options = config

    def keep_compiled(self) -> None:
        cache.store(self._path, bytes(self._kernels.serialize()))


def _must(succeeded: bool, trouble: str) -> None:
    if not succeeded:
        raise CcffError(f"the TensorRT engine {trouble}")

"""The `torch` back end: each model's FP16 graph as a torch module, on the GPU pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch

from ..errors import CcffError, Unsupported
from ..files import sha256
from ..models import cache, graphs
from ..models.cards import Model
from ..models.torch_graph import TorchGraph
from .device import DeviceArray, GpuStream
from .gpu import Call, Engine, GpuBackend, Place, Shape


class TorchBackend(GpuBackend):
    @property
    def name(self) -> str:  # type: ignore[override]
        return f"torch (FP16, {self.driver.gpu})"

    def fingerprint(self, model: Model) -> str:
        return f"{sha256(model.graph)} {graphs.VERSION} {torch.__version__}"

    def engine(self, model: Model) -> Engine:
        path = cache.folder() / "fp16" / f"{sha256(model.graph)[:32]}-{graphs.VERSION}.onnx"
        if not path.is_file():
            cache.store(path, graphs.to_fp16(graphs.read(model.graph)).SerializeToString())
        try:
            return TorchEngine(graphs.read(path), torch.device("cuda", self.driver.ordinal))
        except Unsupported as error:
            raise Unsupported(f"cannot use {model.graph}: {error}") from error


class TorchEngine(Engine):
    def __init__(self, graph: onnx.ModelProto, device: torch.device) -> None:
        self._module, self._device = TorchGraph(graph).to(device), device
        self.fixed_batch = graphs.input_of(graph)[1][0]
        self._pools: dict[int, Any] = {}  # by stream
        # None is ever dropped: that can free the cuBLAS workspace of the others on its stream.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        torch.cuda.current_stream(device).synchronize()

    def prepare(self, shape: Shape, stream: GpuStream) -> Call:
        def call(batch: DeviceArray, place: Place) -> None:
            with self._on(stream):
                results = self._module(torch.as_tensor(batch, device=self._device))
                for name, result in zip(self._module.outputs, results, strict=True):
                    torch.as_tensor(place(name, tuple(result.shape)), device=self._device).copy_(
                        result
                    )

        return call

    def record(self, launch: Callable[[], None], stream: GpuStream) -> Callable[[], None]:
        """torch has to do the recording, so that it keeps the graph's memory apart."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with self._on(stream):
            # A stream runs one graph at a time, so they can share memory.
            graph.capture_begin(self._pools.get(stream.handle), capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        self._pools.setdefault(stream.handle, graph.pool())

        def replay() -> None:
            with self._on(stream):
                graph.replay()

        return replay

    @contextmanager
    def _on(self, stream: GpuStream) -> Iterator[None]:
        try:
            with (
                torch.no_grad(),
                torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, self._device)),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError("the GPU is out of memory") from error
        except RuntimeError as error:
            raise CcffError(f"torch cannot run the model: {str(error).splitlines()[0]}") from error

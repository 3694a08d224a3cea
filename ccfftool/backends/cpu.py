"""The `cpu` back end: OpenVINO, in int8 and bfloat16 where the processor has them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CcffError
from ..models.cards import BUILTIN, Model
from ..ops.streams import HOST, HostStream, Stream
from . import Backend, Limits, compiled

# Importing openvino sends usage data unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov
from openvino import opset13 as ops

from . import gated

# A graph compiled for one shape runs a fifth faster. A small batch wastes little on padding.
BATCH = 4
THREADS = 4  # the most workers that one process keeps busy. Past that they wait for the GIL
HELPER_BYTES = 400 << 20  # together, helpers take at most a quarter of the memory
Compile = Callable[[], ov.CompiledModel]


class CpuBackend(Backend):
    """Each calling thread runs its own batch, on one core."""

    helpers_after = 16

    def __init__(self, *, exact: bool = False) -> None:
        # A batch's activations stay near the processor's cache.
        self.limits = Limits(photos=64, pixel_bytes=16 << 20, faces=64, canvas_pixels=1 << 17)
        # Once glibc has freed a block this large, it keeps freed pictures' pages for the next ones.
        np.empty(31 << 20, np.uint8)
        self._core = ov.Core()
        self._streams: list[Stream] = []
        self._vnni = _has("AVX512_CLX", "AVX512_ICL")
        self._int8 = not exact and (self._vnni or _has("AVX2", "X86_V3"))
        fast = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        floats = "bf16" if fast and self._vnni and not exact else "f32"
        self.name = f"cpu (OpenVINO, {'int8 and ' * self._int8}{floats})"
        self._config = {
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": 1,
            "INFERENCE_PRECISION_HINT": floats,
            "ENABLE_CPU_PINNING": False,
        }

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        try:
            stream = self._streams.pop()
        except IndexError:
            stream = HostStream()
        yield stream
        self._streams.append(stream)

    def load(self, model: Model) -> "CpuNetwork":
        # At 7 bits a detector's landmarks move by a pixel or two, and every later stage follows.
        # They move even if only its proposals are made in int8.
        quantized = self._int8 and (self._vnni or model.role != "detector")
        graph = model.int8 if model.int8 and quantized else model.graph
        return self._from_cache(graph) if graph.is_relative_to(BUILTIN) else self.compile(graph)

    def helpers(self, most: int) -> list[Callable[[], Backend]]:
        if most <= THREADS or not hasattr(os, "sysconf"):  # Windows cannot start them either
            return []
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 // HELPER_BYTES
        return [CpuBackend] * min(most - THREADS + 1, room)

    def compile(self, graph: Path) -> "CpuNetwork":
        with _explained(f"cannot load the model {graph}"):
            return CpuNetwork(graph, *self._read(graph))

    def _from_cache(self, graph: Path) -> "CpuNetwork":
        def export() -> compiled.Exported:
            names, parts = self._read(graph)
            return compiled.Exported(names, [part().export_model().getvalue() for part in parts])

        core, facts = self._core, ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        machine = [core.get_property("CPU", fact) for fact in facts]
        machine += [ov.get_version(), self._config, self._int8, self._vnni]
        with _explained(f"cannot load the model {graph}"):
            names, blobs = compiled.cached(graph, machine, export)
            parts: list[Compile] = [
                partial(core.import_model, blob, "CPU", self._config) for blob in blobs
            ]
            return CpuNetwork(graph, names, parts)

    def _read(self, graph: Path) -> tuple[list[str], list[Compile]]:
        """The outputs' names, and the parts that `CpuNetwork` takes."""
        model = self._core.read_model(graph)
        if self._int8 and not self._vnni:
            _narrow_weights(model)
        shape = model.input().get_partial_shape()
        if shape[0].is_dynamic and all(side.is_static for side in list(shape)[1:]):
            model.reshape([BATCH, *list(shape)[1:]])
        parts = [model]
        if gated.has_gate(model):
            parts = [gated.head(model), gated.tail(model, shut=False), gated.tail(model, shut=True)]
        return [output.any_name for output in model.outputs], [
            partial(self._core.compile_model, part, "CPU", self._config) for part in parts
        ]


class CpuNetwork:
    """A graph with one input. Any thread may call it."""

    def __init__(self, graph: Path, names: list[str], parts: list[Compile]) -> None:
        """`parts` is the whole graph, or its head and its tails for an open and a shut gate."""
        self._graph, self._names = graph, names
        self._head, *self._tails = map(_Part, parts)
        self._head.idle.append(self._head.request())

    def __call__(self, batch: np.ndarray, stream: Stream = HOST) -> dict[str, np.ndarray]:
        with _explained(f"{self._graph} cannot run on an input of shape {batch.shape}"):
            outputs = self._head([batch], np.arange(len(batch)), [])
            if self._tails:
                (gate, *border), outputs = outputs, []
                for shut, tail in enumerate(self._tails):
                    tail([batch, *border], np.flatnonzero((gate == 0) == shut), outputs)
        return dict(zip(self._names, outputs, strict=True))


class _Part:
    """It is compiled again for each thread that calls it at once.

    With one stream OpenVINO runs on the caller's thread. With several, each pass wakes another
    thread, and a sixth of the cores' time is lost.
    """

    def __init__(self, compile: Compile) -> None:
        self._compile = compile
        self._fixed: int | None = None  # the batch size, if it is not free
        self.idle: list[ov.InferRequest] = []

    def request(self) -> ov.InferRequest:
        try:
            return self.idle.pop()
        except IndexError:
            model = self._compile()
        items = model.inputs[0].partial_shape[0]
        self._fixed = items.get_length() if items.is_static else None
        return model.create_infer_request()

    def __call__(
        self, inputs: list[np.ndarray], rows: np.ndarray, outputs: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Fill these rows of `outputs`, which are made if the list is empty."""
        if not len(rows):
            return outputs
        request, size = self.request(), self._fixed or len(rows)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            in_line = part[-1] - part[0] == size - 1 and len(part) == size
            taken = np.s_[part[0] : part[-1] + 1] if in_line else np.resize(part, size)
            given = [values[taken] for values in inputs]
            results = request.infer(given, share_inputs=True, share_outputs=True).to_tuple()
            if not outputs:
                outputs += [np.empty((len(inputs[0]), *r.shape[1:]), r.dtype) for r in results]
            for output, result in zip(outputs, results, strict=True):
                output[part] = result[: len(part)]
        self.idle.append(request)
        return outputs


def _has(*extensions: str) -> bool:
    """Whether the processor has any of these, by NumPy's names."""
    simd: Any = np.show_config(mode="dicts")["SIMD Extensions"]
    return not {*simd.get("baseline", ()), *simd.get("found", ())}.isdisjoint(extensions)


def _narrow_weights(model: ov.Model) -> None:
    """Round int8 filters to 7 bits: without VNNI, x86 sums pairs of products in 16 bits."""
    for product in model.get_ordered_ops():
        # DequantizeLinear is read as Multiply(Convert(levels), steps).
        if product.get_type_name() != "Multiply":
            continue
        widened, steps = product.input_values()
        if widened.get_node().get_type_name() != "Convert":
            continue
        levels = widened.get_node().input_value(0).get_node()
        if levels.get_type_name() == "Constant" and levels.get_element_type() == ov.Type.i8:
            halved = ops.constant(np.round(levels.get_data() / 2).astype(np.int8))
            widened.get_node().input(0).replace_source_output(halved.output(0))
            product.input(1).replace_source_output(ops.multiply(steps, np.float32(2)).output(0))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # OpenVINO puts the cause last, after the places in its own source that passed it on.
        raise CcffError(f"{what}: {str(error).strip().splitlines()[-1]}") from error

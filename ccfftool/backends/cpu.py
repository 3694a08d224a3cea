"""The `cpu` back end: OpenVINO, in int8 and bfloat16 where the processor has them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CcffError
from ..lanes import HOST, Lane
from ..models import Model
from . import Backend, Limits

# Importing openvino sends usage data unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov

# A graph compiled for one shape runs a fifth faster. A small batch wastes little on padding.
BATCH = 4


class CpuBackend(Backend):
    """Each calling thread runs its own batch, on one core."""

    def __init__(self, exact: bool = False) -> None:
        # A batch's activations stay near the processor's cache.
        self.limits = Limits(photos=64, pixel_bytes=16 << 20, faces=8, canvas_pixels=1 << 17)
        self._core = ov.Core()
        fast = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        floats = "bf16" if fast and not exact else "f32"
        # Without VNNI, x86 sums int8 products in 16 bits, and can overflow.
        self._int8 = _has_vnni() and not exact
        self.name = f"cpu (OpenVINO, {'int8 and ' * self._int8}{floats})"
        self._config = {
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": 1,
            "INFERENCE_PRECISION_HINT": floats,
            "ENABLE_CPU_PINNING": False,
        }

    def load(self, model: Model) -> "CpuNetwork":
        return self.compile(model.int8 if model.int8 and self._int8 else model.graph)

    def compile(self, graph: Path) -> "CpuNetwork":
        with _explained(f"cannot load the model {graph}"):
            model = self._core.read_model(graph)
            shape = model.input().get_partial_shape()
            if shape[0].is_dynamic and all(side.is_static for side in list(shape)[1:]):
                model.reshape([BATCH, *list(shape)[1:]])
            return CpuNetwork(partial(self._core.compile_model, model, "CPU", self._config), graph)


class CpuNetwork:
    """A compiled graph with one input. Any thread may call it.

    It is compiled again for each thread that calls it at once. With one stream OpenVINO runs on
    the caller's thread, while with several each pass wakes another thread and leaves a core idle.
    """

    def __init__(self, compile: Callable[[], ov.CompiledModel], graph: Path) -> None:
        self._compile, self._graph, compiled = compile, graph, compile()
        self._names = [output.any_name for output in compiled.outputs]
        items = compiled.input().partial_shape[0]
        self._fixed = items.get_length() if items.is_static else None
        self._idle = [compiled.create_infer_request()]

    def __call__(self, batch: np.ndarray, lane: Lane = HOST) -> dict[str, np.ndarray]:
        count, size = len(batch), self._fixed or len(batch)
        with _explained(f"{self._graph} cannot run on an input of shape {batch.shape}"):
            try:
                request = self._idle.pop()
            except IndexError:
                request = self._compile().create_infer_request()
            parts = [
                request.infer(_padded(batch[n : n + size], size), share_inputs=True).to_tuple()
                for n in range(0, count, size)
            ]
            self._idle.append(request)
        return {
            name: np.concatenate(outputs)[:count]
            for name, outputs in zip(self._names, zip(*parts, strict=True), strict=True)
        }


def _has_vnni() -> bool:
    simd: Any = np.show_config(mode="dicts")["SIMD Extensions"]
    levels = {*simd.get("baseline", ()), *simd.get("found", ())}
    return not levels.isdisjoint({"AVX512_CLX", "AVX512_ICL"})


def _padded(batch: np.ndarray, size: int) -> np.ndarray:
    return batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # OpenVINO puts the cause last, after the places in its own source that passed it on.
        raise CcffError(f"{what}: {str(error).strip().splitlines()[-1]}") from error

"""The `cpu` back end: OpenVINO, in bfloat16 where the processor has it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import CcffError

# Importing openvino sends usage data unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov


class CpuBackend:
    """Compiles graphs for `workers` threads, each of which runs its own batch on one core."""

    def __init__(self, workers: int, exact: bool = False) -> None:
        self._core = ov.Core()
        fast = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if fast and not exact else "f32"
        self._config = {
            "NUM_STREAMS": workers,
            "INFERENCE_NUM_THREADS": workers,
            "INFERENCE_PRECISION_HINT": self.precision,
            "ENABLE_CPU_PINNING": False,
        }

    def load(self, graph: Path) -> "CpuNetwork":
        with _explained(f"cannot load the model {graph}"):
            model = self._core.read_model(graph)
            return CpuNetwork(self._core.compile_model(model, "CPU", self._config), graph)


class CpuNetwork:
    """A compiled graph with one input. Any thread may call it."""

    def __init__(self, compiled: ov.CompiledModel, graph: Path) -> None:
        self._compiled, self._graph = compiled, graph
        self._names = [output.any_name for output in compiled.outputs]
        # Many published graphs are fixed at a batch of one.
        self._one_by_one = compiled.input().partial_shape[0] == 1
        self._local = threading.local()

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        if self._one_by_one and len(batch) > 1:
            parts = [self(item[None]) for item in batch]
            return {name: np.concatenate([part[name] for part in parts]) for name in self._names}
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        with _explained(f"{self._graph} cannot run on an input of shape {batch.shape}"):
            outputs = self._local.request.infer(batch, share_inputs=True)
        return dict(zip(self._names, outputs.values(), strict=True))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # OpenVINO puts the cause last, after the places in its own source that passed it on.
        raise CcffError(f"{what}: {str(error).strip().splitlines()[-1]}") from error

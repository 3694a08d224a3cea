"""Writes a model's int8 graph, which the CPU back end prefers where the processor has AVX2."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ccfftool.files import atomic
from ccfftool.models.cards import GRAPH, INT8_GRAPH
from ccfftool.models.graphs import folded, read

from .model_folder import store_as_fp16, strip_notes

PERCENTILE = 99.999  # of an activation's magnitudes; the rest are clipped
LARGE = 250_000  # weights. A linear layer of that many is stored in int8 too, to save space


def quantize(folder: Path, batches: Iterable[np.ndarray]) -> None:
    """Quantize the hidden convolutions, calibrated on float32 `batches` of the model's input.

    Layers that read pixels, and all the arithmetic of warping and blending, stay in floats.
    """
    model = folded(read(folder / GRAPH))
    graph = model.graph
    weights = {w.name: w for w in graph.initializer}
    convs = [n for n in graph.node if n.op_type == "Conv" and weights[n.input[1]].dims[1] >= 16]
    ranges = _ranges(model, {n.input[0] for n in convs}, batches)

    def constant(name: str, value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    linear = {node.input[1] for node in graph.node if node.op_type == "Gemm"}
    large = sorted(name for name in linear if np.prod(weights[name].dims) >= LARGE)
    nodes = []
    for name in [conv.input[1] for conv in convs] + large:
        filters = numpy_helper.to_array(weights[name])
        step = np.maximum(abs(filters).reshape(len(filters), -1).max(1), 1e-8) / 127
        levels = np.round(filters.T / step).T.astype(np.int8)
        graph.initializer.remove(weights[name])
        inputs = [constant(f"{name}.int8", levels), constant(f"{name}.step", step)]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))
    for node in graph.node:
        nodes.append(node)
        # Every reader gets the rounded value, so that a skip connection stays in bytes too.
        if (name := node.output[0]) in ranges:
            top, signed = ranges[name]
            scale = [
                constant(f"{name}.step", np.array(top / (127 if signed else 255), np.float32)),
                constant(f"{name}.zero", np.zeros((), np.int8 if signed else np.uint8)),
            ]
            node.output[0] = f"{name}.float"
            nodes.append(
                helper.make_node("QuantizeLinear", [node.output[0], *scale], [f"{name}.int8"])
            )
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}.int8", *scale], [name]))
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    store_as_fp16(graph, linear)
    strip_notes(graph)
    with atomic(folder / INT8_GRAPH) as draft:
        draft.write_bytes(model.SerializeToString())


def _ranges(
    model: onnx.ModelProto, names: set[str], batches: Iterable[np.ndarray]
) -> dict[str, tuple[float, bool]]:
    """Each activation's largest magnitude worth keeping, and whether it is ever negative."""
    from ccfftool.backends.cpu import CpuBackend  # the GPU checks train without OpenVINO

    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in sorted(names))
    with TemporaryDirectory() as scratch:
        onnx.save(probe, path := Path(scratch, GRAPH))
        network = CpuBackend(exact=True).compile(path)
    seen = np.array(
        [
            [(np.percentile(abs(x), PERCENTILE), x.min()) for x in network(batch).values()]
            for batch in batches
        ]
    )
    tops, lows = np.maximum(seen[..., 0].max(0), 1e-6), seen[..., 1].min(0)
    return {name: (top, low < 0) for name, top, low in zip(sorted(names), tops, lows, strict=True)}

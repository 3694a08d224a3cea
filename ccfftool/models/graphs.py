"""Rewrites ONNX graphs: folded, and for a GPU, in FP16 where that is safe."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ..errors import CcffError

VERSION = 1  # of `to_fp16`, whose results are cached
FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
# These always run in FP16, and the second kind does when all that it is given is FP16 already.
# The rest stays FP32: normalisation, sampling grids, and the warping and blending of pixels.
_HEAVY = {"Conv", "ConvTranspose", "Gemm"}
_FOLLOWING = {
    "Relu",
    "LeakyRelu",
    "PRelu",
    "Add",
    "Concat",
    "MaxPool",
    "Resize",
    "Reshape",
    "Flatten",
}


def read(graph: Path) -> onnx.ModelProto:
    try:
        return onnx.load(graph, "protobuf")
    except (DecodeError, OSError) as error:
        raise CcffError(f"cannot load the model {graph}: {error}") from error


def input_of(model: onnx.ModelProto) -> tuple[str, list[int | None]]:
    """The input's name, and its shape, with None where that is free."""
    given = model.graph.input[0]
    return given.name, [side.dim_value or None for side in given.type.tensor_type.shape.dim]


def folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Constants are worked out, and each batch norm joins its convolution."""
    import onnxscript.optimizer

    # Older exporters list weights among the inputs, where they do not count as constants.
    weights = {weight.name for weight in model.graph.initializer}
    for given in [given for given in model.graph.input if given.name in weights]:
        model.graph.input.remove(given)
    model.ir_version = max(model.ir_version, 4)
    return onnxscript.optimizer.optimize(model, input_size_limit=1 << 28, output_size_limit=1 << 28)


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """A strongly typed mix of FP16 and FP32, whose input and outputs are still FP32."""
    model = folded(model)
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    outputs, nodes = {output.name for output in graph.output}, []
    half: dict[str, str] = {}  # each FP32 value's FP16 twin
    born_half: set[str] = set()
    only_half: set[str] = set()  # those of them that no node has yet written as FP32

    def as_half(name: str) -> str:
        if name not in half:
            half[name] = f"{name}.fp16"
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(values, half[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [half[name]], to=HALF))
        return half[name]

    def as_float(name: str) -> None:
        if name in only_half:
            only_half.remove(name)
            nodes.append(helper.make_node("Cast", [half[name]], [name], to=FLOAT))

    for node in graph.node:
        data = list(node.input[: 1 if node.op_type in ("Resize", "Reshape") else None])
        moving = [name for name in data if name not in weights]
        follows = node.op_type in _FOLLOWING and moving and born_half.issuperset(moving)
        if node.op_type in _HEAVY or follows:
            node.input[: len(data)] = [name and as_half(name) for name in data]
            name = node.output[0]
            node.output[0] = half[name] = f"{name}.fp16"
            born_half.add(name)
            only_half.add(name)
        else:
            for name in node.input:
                as_float(name)
        nodes.append(node)
    for name in sorted(outputs):
        as_float(name)

    used = {name for node in nodes for name in node.input} | outputs
    kept = [weight for weight in graph.initializer if weight.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model

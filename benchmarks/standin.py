"""A network of SFace's shape with random weights, for timing where SFace cannot be downloaded."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# MobileNet-v1's depthwise blocks as (outputs, stride), after a first layer of stride 1.
# SFace's activations are PReLU.
BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
BLOCKS += [(1024, 2), (1024, 1)]


def write(path: Path) -> None:
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def add(operator: str, *shape: int, **attributes: object) -> None:
        inputs = [nodes[-1].output[0] if nodes else "data"]
        if shape:
            spread = 0.25 if operator == "PRelu" else (2 / np.prod(shape[1:])) ** 0.5
            values = rng.normal(0, spread, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(values, f"w{len(nodes)}"))
            inputs.append(weights[-1].name)
        nodes.append(helper.make_node(operator, inputs, [f"x{len(nodes)}"], **attributes))  # type: ignore[arg-type]

    add("Conv", 32, 3, 3, 3, pads=[1] * 4)
    add("PRelu", 32, 1, 1)
    width = 32
    for outputs, stride in BLOCKS:
        add("Conv", width, 1, 3, 3, pads=[1] * 4, strides=[stride] * 2, group=width)
        add("PRelu", width, 1, 1)
        add("Conv", outputs, width, 1, 1)
        add("PRelu", outputs, 1, 1)
        width = outputs
    add("Flatten")
    add("Gemm", 128, width * 7 * 7, transB=1)
    graph = helper.make_graph(
        nodes,
        "sface-stand-in",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, [1, 3, 112, 112])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [1, 128])],
        weights,
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path
    )

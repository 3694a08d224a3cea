"""Cuts an OpenVINO graph at its `gate` output, so that faces that shut the gate cost less."""

import math

import numpy as np
import openvino as ov
from openvino import opset13 as ops

GATE = "gate"


def has_gate(model: ov.Model) -> bool:
    """Whether it has one value for each face, at a place where faces can be parted."""
    if model.is_dynamic() or not any(GATE in output.names for output in model.outputs):
        return False
    faces = model.input().shape[0]
    parted = all(list(value.shape)[:1] == [faces] for value in _border(model))
    return parted and math.prod(_gate(model).shape) == faces


def head(whole: ov.Model) -> ov.Model:
    """Gives the gate, and then the inputs of a tail."""
    model = whole.clone()
    return ov.Model([_gate(model), *_border(model)], model.get_parameters())


def tail(whole: ov.Model, shut: bool) -> ov.Model:
    """The rest of the graph. With the gate shut, whatever it multiplies is left out."""
    model, parameters = whole.clone(), []
    border = _border(model)
    for use in _gate(model).get_target_inputs() if shut else ():
        if (node := use.get_node()).get_type_name() == "Multiply":
            node.output(0).replace(ops.constant(np.zeros(node.shape, np.float32)).output(0))
    for value in border:
        parameters.append(ops.parameter(value.partial_shape, value.element_type))
        value.replace(parameters[-1].output(0))
    return ov.Model(model.get_results(), [model.input().get_node(), *parameters])


def _gate(model: ov.Model) -> ov.Output:
    return model.output(GATE).get_node().input_value(0)


def _border(model: ov.Model) -> list[ov.Output]:
    """What is worked out from the pixels on the way to the gate, and is wanted after it too."""
    early = ov.Model([_gate(model)], model.get_parameters()).get_ordered_ops()
    late = _ids(model.get_ordered_ops()) - _ids(early)
    varying, border = _ids(model.get_parameters()), []
    for node in early:
        sources = _ids([value.get_node() for value in node.input_values()])
        if sources & varying and node.get_type_name() != "ShapeOf":
            varying |= _ids([node])
            for value in node.outputs():
                if late & _ids([use.get_node() for use in value.get_target_inputs()]):
                    border.append(value)
    return border


def _ids(nodes: list[ov.Node]) -> set[int]:
    return {node.get_instance_id() for node in nodes}

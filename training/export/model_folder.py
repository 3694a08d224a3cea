"""Writes a network as a model folder, and reads its weights back for further training."""

import copy
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx import helper, numpy_helper
from torch import nn

from ccfftool.errors import CcffError
from ccfftool.files import atomic
from ccfftool.models.cards import CARD, FORMAT, GRAPH, INT8_GRAPH
from ccfftool.models.graphs import read
from ccfftool.ops.geometry import Template
from ccfftool.ops.kernels import Normalization

_HALF = ".half"


def placement(template: Template) -> dict[str, Any]:
    return {"size": template.size, "points": template.points}


def export(
    network: nn.Module, outputs: Sequence[str], card: dict[str, Any], folder: Path, planes: int = 3
) -> None:
    """The graph keeps torch's names and its batch norms, so that `load_weights` can undo this."""
    norm = Normalization()
    given = {"channels": "rgb", "mean": norm.mean, "std": norm.std} | card.get("input", {})
    card = {"format": FORMAT} | card | {"input": given}
    free = {0: torch.export.Dim("batch")}
    if "size" not in given:
        free |= {2: 16 * torch.export.Dim("rows"), 3: 16 * torch.export.Dim("columns")}
    width, height = given.get("size", (96, 64))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists what it has no use for
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of itself
    program = torch.onnx.export(
        copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format).eval(),  # type: ignore[call-overload]
        (torch.zeros(2, planes, height, width),),
        input_names=["rgb"],
        output_names=list(outputs),
        dynamic_shapes=(free,),
        opset_version=18,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    parameters = dict(network.named_parameters())

    def foldable(node: Any) -> bool | None:
        return False if any(value and value.name in parameters for value in node.inputs) else None

    onnxscript.optimizer.fold_constants(
        program.model, onnx_shape_inference=True, should_fold=foldable
    )
    onnxscript.optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    store_as_fp16(model.graph, {name for name, p in parameters.items() if p.ndim > 1})
    strip_notes(model.graph)
    folder.mkdir(exist_ok=True)
    (folder / INT8_GRAPH).unlink(missing_ok=True)  # it was made from the graph that this replaces
    with atomic(folder / GRAPH) as draft:
        draft.write_bytes(model.SerializeToString())
    with atomic(folder / CARD) as draft:
        draft.write_text(json.dumps(card, indent=2) + "\n")


def store_as_fp16(graph: onnx.GraphProto, weights: set[str]) -> None:
    """Store these weights as float16."""
    for weight in graph.initializer:
        if (name := weight.name) in weights:
            half = numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(half, name + _HALF))
            cast = helper.make_node("Cast", [name + _HALF], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)


def strip_notes(graph: onnx.GraphProto) -> None:
    """The exporter's notes name local source files."""
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del item.metadata_props[:]


def stored_weights(folder: Path) -> dict[str, onnx.TensorProto]:
    if not (folder / GRAPH).is_file():
        raise CcffError(f"{folder} has no {GRAPH}: is it a finished training run?")
    return {w.name.removesuffix(_HALF): w for w in read(folder / GRAPH).graph.initializer}


def load_weights(network: nn.Module, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
    """Fill `network`, or its weights of `wanted` names, from a folder that `export` wrote."""
    stored = stored_weights(folder)
    for name, tensor in network.state_dict().items():
        if name.endswith("num_batches_tracked") or not wanted(name):
            continue
        if name not in stored or tuple(stored[name].dims) != tensor.shape:
            raise CcffError(f"{folder} holds another kind of network: its {name} does not fit")
        tensor.copy_(torch.tensor(numpy_helper.to_array(stored[name])))

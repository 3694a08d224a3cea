"""Runs a model's ONNX graph as a torch module: for the `torch` back end, and for losses."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import Unsupported

_TYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64, 10: torch.float16}
_Step = tuple[Callable[..., Any], list[str], list[str], dict[str, Any]]


class TorchGraph(nn.Module):
    """Gives the graph's outputs, in order. Gradients reach the input.

    Shapes, indices and scales stay on the host, so that a pass never waits for the device, and
    a CUDA graph can record it.
    """

    def __init__(self, model: onnx.ModelProto, trainable: bool = False) -> None:
        super().__init__()
        graph = model.graph
        stored = {weight.name: weight for weight in graph.initializer}
        self.input = next(given.name for given in graph.input if given.name not in stored)
        self.outputs = [output.name for output in graph.output]
        values = {name: torch.tensor(numpy_helper.to_array(w)) for name, w in stored.items()}
        self._steps: list[_Step] = []
        statistics: set[str] = set()
        for node in graph.node:
            if node.op_type not in OPERATORS:
                raise Unsupported(f"only the cpu back end runs its {node.op_type} node")
            options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            if options.pop("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
                raise Unsupported("only the cpu back end runs its automatic padding")
            inputs = list(node.input)
            if node.op_type == "Resize" and inputs[2] in values:
                options["factors"], inputs[2] = values[inputs[2]].tolist(), ""
            kind, slope = node.op_type, values.get(inputs[-1]) if inputs else None
            if kind == "PRelu" and not trainable and slope is not None and slope.numel() == 1:
                # The same function, with a gradient that is several times quicker on a CPU.
                kind, inputs, options = "LeakyRelu", inputs[:1], {"alpha": slope.item()}
            step = OPERATORS[kind], inputs, list(node.output), options
            if all(name in values for name in inputs if name):
                _run(step, values)
            else:
                self._steps.append(step)
                statistics |= set(inputs[3:] if node.op_type == "BatchNormalization" else ())

        last = {name: number for number, step in enumerate(self._steps) for name in step[1]}
        last |= dict.fromkeys(self.outputs, -1)
        self._spent = [{n for n in s[1] if n and last[n] == k} for k, s in enumerate(self._steps)]
        used = {name: value for name, value in values.items() if name in last}
        self._whole = {name: v for name, v in used.items() if not v.is_floating_point()}
        self._slots = {n: f"w{k}" for k, n in enumerate(used) if n not in self._whole}
        for name, slot in self._slots.items():
            value = used[name]
            if value.ndim == 4:
                value = value.contiguous(memory_format=torch.channels_last)
            if trainable and value.ndim and name not in statistics:
                self.register_parameter(slot, nn.Parameter(value))
            else:
                self.register_buffer(slot, value, persistent=trainable)

    def forward(self, batch: Tensor) -> list[Tensor]:
        values = {name: getattr(self, slot) for name, slot in self._slots.items()}
        values |= self._whole | {self.input: batch}
        for step, spent in zip(self._steps, self._spent, strict=True):
            _run(step, values)
            for name in spent:
                del values[name]
        return [values[name] for name in self.outputs]


def _run(step: _Step, values: dict[str, Tensor]) -> None:
    operator, inputs, outputs, options = step
    result = operator(*(values[name] if name else None for name in inputs), **options)
    values.update(zip(outputs, result if isinstance(result, tuple) else [result], strict=False))


def _ints(value: Any) -> Any:
    """Later opsets made inputs of what earlier ones gave as attributes."""
    return value.tolist() if isinstance(value, Tensor) else value


def _alike(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Under autocast, a float32 constant must not widen the activation that it meets."""

    def pair(a: Tensor, b: Tensor) -> Tensor:
        dtype = a.dtype if a.numel() >= b.numel() else b.dtype
        return function(a.to(dtype), b.to(dtype))

    return lambda *values: reduce(pair, values)


def _padded(x: Tensor, pads: list[int] | None, value: float = 0) -> tuple[Tensor, list[int]]:
    """torch's layers pad evenly, so uneven padding is done beforehand."""
    top, left, bottom, right = pads or [0] * 4
    if (top, left) == (bottom, right):
        return x, [top, left]
    return F.pad(x, (left, right, top, bottom), value=value), [0, 0]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **o: Any) -> Tensor:
    x, pads = _padded(x.contiguous(memory_format=torch.channels_last), o.get("pads"))
    return F.conv2d(
        x, weight, bias, o.get("strides", 1), pads, o.get("dilations", 1), o.get("group", 1)
    )


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, **o: Any) -> Tensor:
    strides, pads, extra = o.get("strides", 1), o.get("pads", [0] * 4), o.get("output_padding", 0)
    if pads[:2] != pads[2:] or "output_shape" in o:
        raise Unsupported("only the cpu back end runs its unevenly padded ConvTranspose")
    return F.conv_transpose2d(
        x, weight, bias, strides, pads[:2], extra, o.get("group", 1), o.get("dilations", 1)
    )


def _max_pool(x: Tensor, **o: Any) -> Tensor:
    x, pads = _padded(x, o.get("pads"), -math.inf)
    shape, up = o["kernel_shape"], bool(o.get("ceil_mode"))
    return F.max_pool2d(x, shape, o.get("strides", 1), pads, o.get("dilations", 1), up)


def _average_pool(x: Tensor, **o: Any) -> Tensor:
    if o["kernel_shape"] == list(x.shape[2:]) and not any(o.get("pads", ())):
        return x.mean((2, 3), keepdim=True)
    x, pads = _padded(x, o.get("pads"))
    flags = bool(o.get("ceil_mode")), bool(o.get("count_include_pad"))
    return F.avg_pool2d(x, o["kernel_shape"], o.get("strides", 1), pads, *flags)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **o: Any) -> Tensor:
    a, b = a.T if o.get("transA") else a, b.T if o.get("transB") else b
    if c is None:
        return a @ b * o.get("alpha", 1)
    return torch.addmm(c, a, b, alpha=o.get("alpha", 1), beta=o.get("beta", 1))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts = _ints(starts)
    axes, steps = _ints(axes) or range(len(starts)), _ints(steps) or [1] * len(starts)
    for start, end, axis, step in zip(starts, _ints(ends), axes, steps, strict=True):
        size = x.shape[axis]
        start, end, step = slice(start, end, step).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _pad(x: Tensor, pads: Any, *rest: Any, **o: Any) -> Tensor:
    if (
        o.get("mode", b"constant") != b"constant"
        or o.get("value")
        or any(r is not None for r in rest)
    ):
        raise Unsupported("only the cpu back end runs its Pad, which is not a plain one of zeros")
    pads = _ints(pads)
    return F.pad(x, [pads[axis + end] for axis in range(x.ndim)[::-1] for end in (0, x.ndim)])


def _gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    picked = torch.stack([x.select(axis, n) for n in index.flatten().tolist()], axis)
    return picked.reshape((*x.shape[:axis], *index.shape, *x.shape[axis % x.ndim + 1 :]))


def _resize(x: Tensor, _: Any = None, scales: Any = None, sizes: Any = None, **o: Any) -> Tensor:
    if o.get("mode", b"nearest") != b"nearest":
        raise Unsupported("only the cpu back end runs its interpolating Resize")
    if sizes is not None:
        return F.interpolate(x, _ints(sizes)[2:])
    return F.interpolate(x, scale_factor=(o.get("factors") or _ints(scales))[2:])


def _grid_sample(x: Tensor, grid: Tensor, **o: Any) -> Tensor:
    mode = o.get("mode", b"linear").decode().removeprefix("bi")
    mode = mode if mode == "nearest" else f"bi{mode}"
    padding = o.get("padding_mode", b"zeros").decode()
    return F.grid_sample(x, grid, mode, padding, bool(o.get("align_corners")))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Any = None, keepdims: int = 1, **_: Any) -> Tensor:
        return function(x, dim=_ints(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduced


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n or (0 if allowzero else x.shape[k]) for k, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(axes := _ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in axes), x)


def _constant(**options: Any) -> Tensor:
    (value,) = options.values()
    return torch.tensor(numpy_helper.to_array(value) if "value" in options else value)


def _depth_to_space(x: Tensor, blocksize: int, mode: bytes = b"DCR") -> Tensor:
    if mode == b"DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Erf", "Exp", "Neg", "Relu")},
    **{name: getattr(torch, name.lower()) for name in ("Sigmoid", "Sqrt", "Tanh", "MatMul")},
    **{name: _alike(getattr(torch, name.lower())) for name in ("Add", "Sub", "Mul", "Pow")},
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Max": _alike(torch.maximum),
    "Min": _alike(torch.minimum),
    "Clip": lambda x, min=None, max=None: x.clamp(min, max),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: F.prelu(x, slope.flatten().to(x.dtype)),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": lambda x, scale, bias=None, axis=-1, epsilon=1e-5, **_: F.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "Resize": _resize,
    "GridSample": _grid_sample,
    "DepthToSpace": _depth_to_space,
    "Constant": _constant,
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": lambda x, to, **_: x.to(_TYPES[to]),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Concat": lambda *values, axis: torch.cat(values, axis),
    "Split": lambda x, split=None, axis=0, num_outputs=None: (
        x.chunk(num_outputs, axis) if split is None else x.split(_ints(split), axis)
    ),
    "Pad": _pad,
    "Slice": _slice,
    "Gather": _gather,
}

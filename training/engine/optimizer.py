"""Optimisers for one network, with a state that safetensors can hold."""

from typing import Any

import torch
from torch import Tensor, nn


class Optimizer:
    parameters: list[nn.Parameter]
    _parts: dict[str, torch.optim.Optimizer]

    def step(self, rate: float) -> None:
        for part in self._parts.values():
            part.param_groups[0]["lr"] = rate
            part.step()

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{number}.{key}": value
            for name, part in self._parts.items()
            for number, state in part.state_dict()["state"].items()
            for key, value in state.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        states = {name: part.state_dict() for name, part in self._parts.items()}
        for path, value in tensors.items():
            name, number, key = path.split(".")
            parameter = self._parts[name].param_groups[0]["params"][int(number)]
            if value.shape == parameter.shape:  # the fused step assumes its parameter's strides
                value = torch.empty_like(parameter).copy_(value)
            states[name]["state"].setdefault(int(number), {})[key] = value
        for name, part in self._parts.items():
            part.load_state_dict(states[name])


def _adam(
    parameters: list[nn.Parameter], betas: tuple[float, float], decay: float
) -> torch.optim.Adam:
    on_gpu = parameters[0].is_cuda
    return torch.optim.Adam(
        parameters, betas=betas, weight_decay=decay, fused=True, capturable=on_gpu
    )


class Adam(Optimizer):
    def __init__(self, network: nn.Module, decay: float = 0) -> None:
        self.parameters = list(network.parameters())
        self._parts = {"adam": _adam(self.parameters, (0.9, 0.999), decay)}


class _Muon(torch.optim.Optimizer):
    """torch.optim.Muon with `match_rms_adamw`, in float32.

    torch's own works in bfloat16, which is very slow on a processor without it.
    """

    def __init__(self, matrices: list[Tensor], momentum: float, decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._momentum, self._decay = momentum, decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            mean = state["momentum_buffer"].lerp_(matrix.grad, 1 - self._momentum)
            update = orthogonalized(matrix.grad.lerp(mean, self._momentum))
            matrix.mul_(1 - group["lr"] * self._decay)
            matrix.add_(update, alpha=-group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring each singular value near to 1.

    They are taken on the Gram matrix, which is nine times smaller than a layer's 3x3 filters.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), device=gram.device)
    for _ in range(5):
        factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix


class Muon(Optimizer):
    """Muon for hidden weights, whose filters must be channels-last, and Adam for the rest."""

    def __init__(self, network: nn.Module, momentum: float = 0.95) -> None:
        self.parameters = list(network.parameters())
        self._hidden = [p for p in self.parameters if _is_hidden(p)]
        # Muon takes only matrices, so it is given views of the filters.
        self._matrices = [_matrix(p.detach()) for p in self._hidden]
        rest = [p for p in self.parameters if not _is_hidden(p)]
        self._parts = {
            "muon": _Muon(self._matrices, momentum, decay=0.05),
            "adam": _adam(rest, (min(0.9, momentum), 0.98), 0),
        }

    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        for matrix, parameter in zip(self._matrices, self._hidden, strict=True):
            matrix.grad = None if parameter.grad is None else _matrix(parameter.grad)
        super().step(rate)


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= 16


def _matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).view(len(weight), -1)

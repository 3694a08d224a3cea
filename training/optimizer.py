"""The optimiser for one network, with a state that safetensors can hold."""

import torch
from torch import Tensor, nn


class Optimizer:
    """Muon for hidden weights, whose filters must be channels-last, and AdamW for the rest."""

    def __init__(self, network: nn.Module, rate: float, decay: float = 0.05) -> None:
        self.rate, self.parameters = rate, list(network.parameters())
        self._hidden = [p for p in self.parameters if _is_hidden(p)]
        # torch's Muon takes only matrices, so it is given views of the filters.
        self._matrices = [_matrix(p.detach()) for p in self._hidden]
        rest = [p for p in self.parameters if not _is_hidden(p)]
        self._parts = {
            "muon": torch.optim.Muon(self._matrices, rate, decay, adjust_lr_fn="match_rms_adamw"),
            "adam": torch.optim.AdamW(rest, rate, (0.9, 0.98), weight_decay=0, fused=True),
        }

    def step(self, loss: Tensor, rate_share: float) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward(inputs=self.parameters)
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        for matrix, parameter in zip(self._matrices, self._hidden, strict=True):
            matrix.grad = None if parameter.grad is None else _matrix(parameter.grad)
        for part in self._parts.values():
            part.param_groups[0]["lr"] = self.rate * rate_share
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


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= 16


def _matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).view(len(weight), -1)

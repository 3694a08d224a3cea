"""Takes one training step, in mixed precision. On a GPU, it replays the step as a CUDA graph."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from .distributed import ProcessGroup
from .optimizer import Optimizer
from .recipe import Losses, Recipe

WARM_STEPS = 50
REPLAYS = 200  # a graph holds the learning rate that it was recorded with


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    # Without native bfloat16, mixed precision is slower than none.
    if device.type == "cpu":
        return torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
    native = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.autocast("cuda", torch.bfloat16, native, cache_enabled=False)


def _shares(losses: Losses, parameters: list[nn.Parameter]) -> Losses:
    """The length of each loss's gradient, as a share of the sum of those lengths."""

    def length(loss: Tensor) -> Tensor:
        if not loss.requires_grad:
            return torch.zeros((), device=loss.device)
        parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return nn.utils.get_total_norm(parts)

    lengths = torch.stack([length(loss) for loss in losses.values()])
    names = (f"{name}_share" for name in losses)
    return dict(zip(names, lengths / lengths.sum().clamp(min=1e-20), strict=True))


class TrainStep:
    def __init__(
        self, recipe: Recipe, optimizers: dict[str, Optimizer], group: ProcessGroup
    ) -> None:
        self._recipe, self._optimizers, self._team = recipe, optimizers, group
        self._replays = recipe.replayable and group.device.type == "cuda" and group.size == 1
        self._taken = 0

    def __call__(self, batch: Batch, step: int, shares: bool = False) -> tuple[list[str], Tensor]:
        """The losses' names and values. `shares` adds `_shares`, unless steps are replayed."""
        age, self._taken = self._taken - WARM_STEPS, self._taken + 1
        if not self._replays or age < 0:
            return self._step(batch, step, shares and not self._replays)
        if age % REPLAYS == 0:
            # A recipe's step may change as it goes. A new layer's tuning and a new optimiser's
            # state cannot be recorded, so the step is first taken plainly.
            self._middle = (step + min(step + REPLAYS, self._recipe.steps)) // 2
            return self._step(batch, self._middle)
        if age % REPLAYS == 1:
            self._given, self._graph = batch, torch.cuda.CUDAGraph()
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._names, self._values = self._step(batch, self._middle)
        for held, part in zip(self._given, batch, strict=True):
            held.copy_(part)
        self._graph.replay()
        return self._names, self._values.clone()

    def _step(self, batch: Batch, step: int, shares: bool = False) -> tuple[list[str], Tensor]:
        updates = self._recipe.updates(batch, step)
        logged: dict[str, Tensor] = {}
        while True:
            with mixed_precision(self._team.device):
                update = next(updates, None)
            if update is None:
                return list(logged), torch.stack(list(logged.values()))
            moved, losses = update
            names = (moved,) if isinstance(moved, str) else moved
            parameters = [p for name in names for p in self._optimizers[name].parameters]
            for parameter in parameters:
                parameter.grad = None
            if shares and len(losses) > 1:
                logged |= _shares(losses, parameters)
            torch.stack([loss.float() for loss in losses.values()]).sum().backward(
                inputs=parameters
            )
            self._team.average([p.grad for p in parameters if p.grad is not None])
            for name in names:
                self._optimizers[name].step(self._recipe.rate(name, step))
            logged |= {key: loss.detach().float() for key, loss in losses.items()}

"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from ccfftool.errors import CcffError


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its mean over the processes."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape) / self.size)

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Take the first process's buffers, as all would on resuming from its checkpoint."""
        if self.size > 1:
            for buffer in module.buffers():
                distributed.broadcast(copy := buffer.contiguous(), 0)
                buffer.copy_(copy)


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


@contextmanager
def process_group(device: str) -> Iterator[ProcessGroup]:
    if device == "cuda" and not torch.cuda.is_available():
        raise CcffError("--device cuda needs an NVIDIA GPU, and a build of torch with CUDA")
    with ExitStack() as stack:
        place = torch.device("cpu")
        if device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(place := torch.device("cuda", int(os.getenv("LOCAL_RANK", 0))))
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")  # tensor cores, for Muon
            # A CUDA graph cannot be recorded on the default stream.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        if not distributed.is_torchelastic_launched():
            yield ProcessGroup(place)
            return
        distributed.init_process_group("gloo" if place.type == "cpu" else "nccl")
        stack.callback(distributed.destroy_process_group)
        yield ProcessGroup(place, distributed.get_rank(), distributed.get_world_size())

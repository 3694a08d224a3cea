"""Pictures as tensors: float32 (N, 3, H, W) RGB in [-1, 1], channels-last in memory."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

Samples = tuple[np.ndarray, ...]  # as the host makes them, a row for each
Batch = tuple[Tensor, ...]  # the same, on the device


def stacked(rows: Iterable[Sequence[np.ndarray | float]]) -> Samples:
    columns = map(np.array, zip(*rows, strict=True))
    return tuple(c.astype(np.float32) if c.dtype == np.float64 else c for c in columns)


def pictures(pixels: Tensor) -> Tensor:
    """From uint8 (N, H, W, 3)."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def relit(batch: Tensor, strength: float = 1) -> Tensor:
    """A slight change of exposure and tint, and some noise, so that no two uses are the same."""

    def draw(channels: int, spread: float) -> Tensor:
        return torch.randn(len(batch), channels, 1, 1, device=batch.device) * spread * strength

    gain = 1 + draw(1, 0.1) + draw(3, 0.03)
    noise = torch.randn_like(batch[:, :1]) * draw(1, 0.02)
    return (batch * gain + (gain - 1 + draw(1, 0.04) + noise)).clamp_(-1, 1)


def sheet(*batches: Tensor, across: int = 3) -> np.ndarray:
    """A picture that puts each sample's images side by side."""
    strips = torch.cat([batch.detach().float() for batch in batches], 3).permute(0, 2, 3, 1)
    across = min(across, len(strips))
    rows = strips[: len(strips) // across * across].unflatten(0, (-1, across)).transpose(1, 2)
    return ((rows.flatten(2, 3).flatten(0, 1) + 1) * 127.5).clamp(0, 255).byte().cpu().numpy()

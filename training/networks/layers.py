"""The layers that the built-in networks share.

They use plain 3x3 convolutions, which run several times faster per FLOP than depthwise ones,
and widths that are multiples of 16.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops import geometry
from ccfftool.ops.geometry import Template
from ccfftool.ops.kernels import Size


def conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def head(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    """An output layer that starts at zero."""
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def sampling(count: int, places: Tensor) -> Tensor:
    """The matrix that samples a row of `count` cells bilinearly, at `places` from 0 to 1."""
    at = (places * count - 0.5).clamp(0, count - 1)
    return (1 - (torch.arange(count)[:, None] - at).abs()).clamp(min=0)


def resampling(old: int, new: int) -> Tensor:
    """The (old, new) matrix that enlarges a row bilinearly, or halves it."""
    return sampling(old, (torch.arange(new) + 0.5) / new)


# With so few channels, runtimes resize, mirror and transpose far more slowly than they multiply
# matrices, so these are all written as products.
class Resize(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(self, old: Size, new: Size) -> None:
        super().__init__()
        self.register_buffer("columns", resampling(old[0], new[0]), persistent=False)
        self.register_buffer("rows", resampling(old[1], new[1]).T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ (x @ self.columns)


def enlarger(old: int, new: int) -> Resize:
    return Resize((old, old), (new, new))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(width, width), conv(width, width)[:2])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x), inplace=True)


def stage(inputs: int, outputs: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, 2), *(Residual(outputs) for _ in range(blocks)))


class Merge(nn.Module):
    """One step up a U-Net."""

    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__()
        self.narrow, self.mix = nn.Conv2d(coarse, fine, 1, bias=False), conv(fine, fine)

    def joined(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return fine + F.interpolate(self.narrow(coarse), scale_factor=2)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(self.joined(coarse, fine))


class Reframe(nn.Module):
    """Cuts one template's crop from another's."""

    grid: Tensor

    def __init__(self, given: Template, wanted: Template) -> None:
        super().__init__()
        centres = np.stack(np.meshgrid(*(np.arange(side) + 0.5 for side in wanted.size)), -1)
        spots = geometry.apply(wanted.within(given), centres) * 2 / given.size - 1
        self.register_buffer("grid", torch.tensor(spots).float().flatten(1), persistent=False)

    def forward(self, crops: Tensor, jitter: float = 0) -> Tensor:
        """`jitter` is the spread of a random shift, zoom and turn, in half widths of the crop."""
        grid = self.grid.view(1, len(self.grid), -1, 2).expand(len(crops), -1, -1, -1)
        if jitter:
            x, y = grid.unbind(-1)
            right, down, zoom, turn = torch.randn(4, len(crops), 1, 1, device=grid.device) * jitter
            change = [right + 1.5 * (zoom * x - turn * y), down + 1.5 * (zoom * y + turn * x)]
            grid = grid + torch.stack(change, -1)
        cut = F.grid_sample(crops.float(), grid, padding_mode="border", align_corners=False)
        return cut.contiguous(memory_format=torch.channels_last)

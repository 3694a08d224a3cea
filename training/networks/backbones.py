"""The papers' face recognisers.

Each network's `features` gives its blocks' outputs, then its embedding. The third is phi34 in
CCFF-GAN's losses, and the last is phi_-2. `width` is the first layer's filters.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops.geometry import VIEW

from .embedder import Staged
from .layers import conv

FACE_96, FACE_100 = VIEW.scaled(96 / 128), VIEW.scaled(100 / 128)


class _Unit(nn.Module):
    """He et al.'s residual unit, plain or bottleneck, with its layers named as timm names them."""

    def __init__(self, widths: list[int], kernels: tuple[int, ...], stride: int) -> None:
        super().__init__()
        self._depth = len(kernels)
        for n, ((inputs, outputs), kernel) in enumerate(
            zip(pairwise(widths), kernels, strict=True), 1
        ):
            layer = conv(inputs, outputs, stride if n == kernels.index(3) + 1 else 1, kernel)
            self.add_module(f"conv{n}", layer[0])
            self.add_module(f"bn{n}", layer[1])
        same = stride == 1 and widths[0] == widths[-1]
        self.downsample = nn.Identity() if same else conv(widths[0], widths[-1], stride, 1)[:2]

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self._depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(y if n == 1 else F.relu(y)))
        return F.relu(y + self.downsample(x))


def resnet_blocks(depths: tuple[int, ...], width: int, bottleneck: bool) -> list[nn.Module]:
    blocks: list[nn.Module] = [nn.Sequential(*conv(3, width, 2, 7), nn.MaxPool2d(3, 2, 1))]
    inputs = width
    for level, depth in enumerate(depths):
        narrow, units = width << level, []
        inner, kernels = (
            ([narrow, narrow, 4 * narrow], (1, 3, 1)) if bottleneck else ([narrow] * 2, (3, 3))
        )
        for n in range(depth):
            units.append(_Unit([inputs, *inner], kernels, 2 if level and not n else 1))
            inputs = inner[-1]
        blocks.append(nn.Sequential(*units))
    return blocks


def _averaged() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class ResNet50(Staged):
    """phi34 is conv3_4."""

    crop, paper_width = FACE_96, 64

    def __init__(self, width: int) -> None:
        super().__init__(resnet_blocks((3, 4, 6, 3), width, bottleneck=True), _averaged())


class _MaxFeatureMap(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(*self.layer(x).chunk(2, 1))


def _mfm(inputs: int, outputs: int, kernel: int = 3) -> nn.Module:
    return _MaxFeatureMap(nn.Conv2d(inputs, 2 * outputs, kernel, padding=kernel // 2))


class _LightUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_mfm(width, width), _mfm(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class LightCnn(Staged):
    """Wu et al.'s 29 layers, in colour. phi34 ends the two residual units of conv3_x."""

    crop, paper_width = FACE_96, 48

    def __init__(self, width: int) -> None:
        a, b, c, d = width, 2 * width, 4 * width, width * 8 // 3

        def group(inputs: int, outputs: int) -> list[nn.Module]:
            return [_mfm(inputs, inputs, 1), _mfm(inputs, outputs)]

        def units(width: int, count: int) -> list[nn.Module]:
            return [_LightUnit(width) for _ in range(count)]

        pool = nn.MaxPool2d(2)
        blocks = [
            [_mfm(3, a, 5), pool],
            [*units(a, 1), *group(a, b), pool],
            units(b, 2),
            [*group(b, c), pool, *units(c, 3), *group(c, d)],
            [*units(d, 4), *group(d, d), pool],
        ]
        project = nn.Sequential(nn.Flatten(), _MaxFeatureMap(nn.Linear(d * 36, 512)))
        super().__init__([nn.Sequential(*block) for block in blocks], project)


class _VolumetricPool(nn.Module):
    """The largest of 2 x 2 pixels in 2 neighbouring channels."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(x, 2, ceil_mode=True)
        return torch.maximum(x[:, ::2], x[:, 1::2])


def casia_blocks(width: int, volumetric: bool) -> list[nn.Module]:
    """Yi et al.'s five pairs of convolutions, of 32 and 64 filters up to 160 and 320."""
    blocks: list[nn.Module] = []
    inputs = 3
    for n in range(1, 6):
        pool = [_VolumetricPool() if volumetric else nn.MaxPool2d(2, ceil_mode=True)] * (n < 5)
        blocks.append(nn.Sequential(conv(inputs, n * width), conv(n * width, 2 * n * width), *pool))
        inputs = n * width * (1 if volumetric else 2)
    return blocks


class CasiaNet(Staged):
    """With volumetric max pooling, as FF-GAN's C. phi34 ends its third pair."""

    crop, paper_width = FACE_100, 32

    def __init__(self, width: int) -> None:
        super().__init__(casia_blocks(width, volumetric=True), _averaged())


NETWORKS: dict[str, type[ResNet50 | LightCnn | CasiaNet]] = {
    "resnet50": ResNet50,
    "lightcnn": LightCnn,
    "casia": CasiaNet,
}

"""CCFF-GAN's generators and discriminator (Zhang et al., IEEE TIFS 2020, network architecture).

Pictures are (N, 3, 96, 96) in [-1, 1]. `width` is the first block's filters: 64 in the paper.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BINS, BIN_DEGREES, CODE = 13, 15, 512
_SMALLEST = 6  # pixels across, after four halvings


def pose_code(yaw: Tensor, continuous: bool = False) -> Tensor:
    """(N, 13), for -90 to 90 degrees. A continuous code shares its 1 between the nearest bins."""
    place = (yaw / BIN_DEGREES).clamp(-(BINS // 2), BINS // 2)
    centres = torch.arange(BINS, device=yaw.device) - BINS // 2
    return (1 - ((place if continuous else place.round())[:, None] - centres).abs()).clamp(min=0)


class _InstanceNorm(nn.InstanceNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.is_cuda:
            return super().forward(input)
        # The same sums. Only batch norm has a quick CPU kernel for channels-last pictures.
        return torch.cat(
            [F.batch_norm(x, None, None, self.weight, self.bias, True) for x in input.split(1)]
        )


def _normed(layer: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0) -> nn.Sequential:
    norm = _InstanceNorm(layer.out_channels, affine=True)
    return nn.Sequential(layer, norm, nn.LeakyReLU(slope) if slope else nn.ReLU())


def _conv(inputs: int, outputs: int, stride: int = 1, slope: float = 0) -> nn.Sequential:
    return _normed(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), slope)


class _Residual(nn.Module):
    def __init__(self, width: int, slope: float = 0) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(width, width, 1, slope), _conv(width, width, 1, slope))
        # Starting near the identity, an encoder this deep learns several times sooner.
        nn.init.constant_(self.body.get_parameter("1.1.weight"), 0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Generator(nn.Module):
    """G_NF or G_FN: a picture and a pose code, to that face in that pose."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        steps = list(pairwise([width, width, 2 * width, 4 * width, 8 * width]))
        middle = (8 * width, _SMALLEST, _SMALLEST)
        self.first = _conv(3, width)
        self.encoder = nn.Sequential(
            *(nn.Sequential(_Residual(a), _conv(a, b, 2)) for a, b in steps)
        )
        self.middle = nn.Sequential(*(_Residual(8 * width) for _ in range(3)))
        self.code = nn.Sequential(nn.Flatten(), nn.Linear(8 * width * _SMALLEST**2, CODE))
        self.spread = nn.Sequential(
            nn.Linear(CODE + BINS, 8 * width * _SMALLEST**2), nn.Unflatten(1, middle)
        )
        self.decoder = nn.Sequential(
            *(
                nn.Sequential(_normed(nn.ConvTranspose2d(b, a, 4, 2, 1, bias=False)), _Residual(a))
                for a, b in reversed(steps)
            )
        )
        self.last = nn.Sequential(nn.Conv2d(width, 3, 3, padding=1), nn.Tanh())

    def forward(self, picture: Tensor, code: Tensor) -> Tensor:
        face = self.code(self.middle(self.encoder(self.first(picture))))
        spread = self.spread(torch.cat([face, code.to(face.dtype)], 1))
        return self.last(self.decoder(spread.contiguous(memory_format=torch.channels_last))).float()


class Discriminator(nn.Module):
    """D(picture, code): near 1 for a real face in that pose, and near 0 otherwise."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        widths = [3, width, 2 * width, 4 * width, 8 * width]
        self.encoder = nn.Sequential(*(_conv(a, b, 2, 0.2) for a, b in pairwise(widths)))
        self.middle = nn.Sequential(*(_Residual(8 * width, 0.2) for _ in range(2)))
        self.code = nn.Sequential(
            nn.Flatten(), nn.Linear(8 * width * _SMALLEST**2, CODE), nn.LeakyReLU(0.2)
        )
        self.score = nn.Sequential(
            nn.Linear(CODE + BINS, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)
        )

    def forward(self, picture: Tensor, code: Tensor) -> Tensor:
        face = self.code(self.middle(self.encoder(picture)))
        return self.score(torch.cat([face, code.to(face.dtype)], 1)).float()[:, 0]


class ToFront(nn.Module):
    """G_NF with the code of 0 degrees, as `frontalize` runs it."""

    frontal: Tensor

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator
        self.register_buffer("frontal", pose_code(torch.zeros(1)), persistent=False)

    def forward(self, picture: Tensor) -> Tensor:
        return self.generator(picture, self.frontal.expand(picture.shape[0], -1))


class ToPose(nn.Module):
    """G_FN, as `rotate` runs it: a fourth plane holds the yaw, as a share of 90 degrees."""

    def __init__(self, generator: Generator, continuous: bool) -> None:
        super().__init__()
        self.generator, self.continuous = generator, continuous

    def forward(self, planes: Tensor) -> Tensor:
        return self.generator(planes[:, :3], pose_code(planes[:, 3, 0, 0] * 90, self.continuous))

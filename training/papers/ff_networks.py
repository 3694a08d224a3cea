"""FF-GAN's R, G and D (Yin et al., ICCV 2017, supplement). Its C is in ..backbones.

Pictures are (N, 3, 100, 100) in [-1, 1]. `width` is G's first filters: 64 in the paper.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ..networks.backbones import casia_blocks
from ..networks.layers import conv

CAMERA = 8  # values in a weak-perspective matrix


class Regressor(nn.Module):
    """R: a CASIA-Net whose last two blocks are doubled, for the texture and for the rest."""

    def __init__(
        self, shape: int = 199, expression: int = 29, texture: int = 40, width: int = 64
    ) -> None:
        super().__init__()

        def branch(outputs: int) -> nn.Sequential:
            late = casia_blocks(width // 2, volumetric=False)[3:]
            return nn.Sequential(
                *late, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5 * width, outputs)
            )

        self.trunk = nn.Sequential(*casia_blocks(width // 2, volumetric=False)[:3])
        self.geometry, self.texture = branch(CAMERA + shape + expression), branch(texture)

    def forward(self, picture: Tensor) -> Tensor:
        shared = self.trunk(picture)
        return torch.cat([self.geometry(shared), self.texture(shared)], 1).float()


def _up(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> nn.Sequential:
    layer = nn.ConvTranspose2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Generator(nn.Module):
    """G(x, p). Both are brought to 50 x 50, and joined ahead of an encoder-decoder."""

    def __init__(self, coefficients: int = 276, width: int = 64) -> None:
        super().__init__()
        w = width
        self.from_coefficients = nn.Sequential(
            nn.Unflatten(1, (coefficients, 1, 1)),
            _up(coefficients, 4 * w, 5, 1, 0),
            _up(4 * w, 2 * w, 5, 5, 0),
            _up(2 * w, w, 4, 2, 1),
        )
        self.from_picture = conv(3, w, 2, 4)
        self.down_50, self.down_25 = conv(2 * w, 2 * w), conv(2 * w, 4 * w, 2, 4)
        self.middle = nn.Sequential(conv(4 * w, 8 * w, 2, 4), conv(8 * w, 8 * w))
        self.up_25 = _up(8 * w, 4 * w, 3, 2, 0)
        self.up_50 = nn.Sequential(conv(8 * w, 4 * w), _up(4 * w, 2 * w, 4, 2, 1))
        self.up_100 = nn.Sequential(conv(4 * w, 2 * w), _up(2 * w, w, 4, 2, 1))
        self.last = nn.Sequential(nn.Conv2d(w, 3, 3, padding=1), nn.Tanh())

    def forward(self, picture: Tensor, p: Tensor) -> Tensor:
        at_50 = self.down_50(torch.cat([self.from_picture(picture), self.from_coefficients(p)], 1))
        at_25 = self.down_25(at_50)
        x = self.up_50(torch.cat([self.up_25(self.middle(at_25)), at_25], 1))
        return self.last(self.up_100(torch.cat([x, at_50], 1))).float()


class Discriminator(nn.Module):
    """D: logits for generated (0) and real (1)."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([3, width, 2 * width, 4 * width, 8 * width, 8 * width]):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2, True)]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * width * 9, 2))

    def forward(self, picture: Tensor) -> Tensor:
        return self.layers(picture).float()


class ToFront(nn.Module):
    """G(x, R(x)), as `frontalize` runs it."""

    def __init__(self, counts: tuple[int, ...], width: int) -> None:
        super().__init__()
        shape, expression, texture = counts
        self.regressor = Regressor(shape, expression, texture, width)
        self.generator = Generator(CAMERA + sum(counts), width)

    def forward(self, picture: Tensor) -> Tensor:
        return self.generator(picture, self.regressor(picture))

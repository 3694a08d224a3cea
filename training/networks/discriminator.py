"""The built-in generator's discriminator: on pixels, and on other networks' features."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

HALF = 80  # pixels: half of a view, and a little of the other half


def _layers(*widths: int, kernel: int, stride: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [
            spectral_norm(nn.Conv2d(inputs, outputs, kernel, stride, 1)),
            nn.LeakyReLU(0.2, True),
        ]
    return layers


def _patches(*widths: int, kernel: int, stride: int) -> nn.Sequential:
    layers = _layers(*widths, kernel=kernel, stride=stride)
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 3, padding=1))


class Halves(nn.Module):
    """Judges each side of a head alone, so that being symmetric gives nothing away."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            *_layers(3, 32, 64, kernel=4, stride=2),
            *_layers(64, 64, kernel=3, stride=1),
            *_layers(64, 128, kernel=4, stride=2),
        )
        self.patches = _patches(128, 128, kernel=3, stride=1)
        self.coarse = nn.Sequential(
            *_layers(128, 192, 192, kernel=4, stride=2),
            nn.Flatten(),
            spectral_norm(nn.Linear(192 * 4 * 2, 192)),
            nn.LeakyReLU(0.2, True),
            nn.Linear(192, 1),
        )

    def forward(self, view: Tensor) -> list[Tensor]:
        halves = torch.stack([view[..., :HALF], view[..., -HALF:].flip(3)], 1).flatten(0, 1)
        fine = self.fine((halves * 6).contiguous(memory_format=torch.channels_last))
        return [self.patches(fine), self.coarse(fine)]


class Discriminator(nn.Module):
    def __init__(self, feature_widths: Sequence[int], texture_widths: Sequence[int] = ()) -> None:
        super().__init__()
        self.pixels = _patches(3, 16, 48, 96, 96, kernel=4, stride=2)
        self.parts = _patches(feature_widths[1], 64, 96, kernel=4, stride=2)
        self.whole = _patches(feature_widths[2], 96, kernel=3, stride=1)
        self.halves = Halves()
        self.textures = nn.ModuleList(
            _patches(width, *[96] * (3 - n), kernel=4, stride=2)
            for n, width in enumerate(texture_widths)
        )

    def forward(self, view: Tensor, features: list[Tensor], textures: list[Tensor]) -> list[Tensor]:
        """Scores (N, K) of how real each of a view's patches looks."""
        with parametrize.cached():
            with torch.autocast(view.device.type, enabled=False):  # the power iteration is FP32
                _ = [layer.weight for layer in self.modules() if parametrize.is_parametrized(layer)]
            scores = [self.pixels(view * 4), self.parts(features[1]), self.whole(features[2])]
            scores += self.halves(view)
            scores += [head(x * 12) for head, x in zip(self.textures, textures, strict=True)]
        return [score.float().reshape(len(view), -1) for score in scores]

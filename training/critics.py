"""The built-in generator's discriminator: on pixels, and on a recogniser's features."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm


def _patches(*widths: int, kernel: int, stride: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [
            spectral_norm(nn.Conv2d(inputs, outputs, kernel, stride, 1)),
            nn.LeakyReLU(0.2, True),
        ]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 3, padding=1))


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pixels = _patches(3, 16, 48, 96, 96, kernel=4, stride=2)
        self.parts = _patches(64, 64, 96, kernel=4, stride=2)
        self.whole = _patches(128, 96, kernel=3, stride=1)

    def forward(self, view: Tensor, features: list[Tensor]) -> list[Tensor]:
        """Maps of how real each patch looks."""
        scores = self.pixels(view * 4), self.parts(features[1]), self.whole(features[2])
        return [score.float() for score in scores]

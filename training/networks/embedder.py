"""The built-in embedder. It takes float32 (N, 3, H, W) RGB in [-1, 1]."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ccfftool.ops.geometry import Template

from .layers import Residual, conv, stage

TEACHER_CROP = Template((128, 128), ((64.0, 59.1), (64.0, 105.6)))  # reid-retail-0095's


class Staged(nn.Module):
    """A recogniser: some stages, then a projection to the embedding."""

    crop: ClassVar[Template]
    widths: ClassVar[tuple[int, ...]]  # of an embedder's maps at 32, 16 and 8 px

    def __init__(self, stages: list[nn.Module], project: nn.Module) -> None:
        super().__init__()
        self.stages, self.project = nn.ModuleList(stages), project

    def features(self, rgb: Tensor) -> list[Tensor]:
        """Each stage's output, then the embedding."""
        outputs = [rgb]
        for layer in (*self.stages, self.project):
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def forward(self, rgb: Tensor) -> Any:
        return self.features(rgb)[-1]


class Embedder(Staged):
    """0.48 GFLOP. It takes its teacher's crop, and its maps are at its teacher's strides."""

    crop, widths = TEACHER_CROP, (32, 80, 176)

    def __init__(self) -> None:
        fine, middle, coarse = self.widths
        stem = nn.Sequential(_Standardize(), conv(3, fine, 4, 7), Residual(fine))
        weigh_places = _WeighPlaces(512, 512, 8, groups=512, bias=False)
        super().__init__(
            [stem, stage(fine, middle, 3), stage(middle, coarse, 3), conv(coarse, 512, 1, 1)],
            nn.Sequential(weigh_places, nn.Flatten(), nn.Linear(512, 256), nn.BatchNorm1d(256)),
        )
        nn.init.constant_(weigh_places.weight, 1 / 64)
        self.rate = nn.Sequential(nn.Linear(fine + 512 + 1, 64), nn.ReLU(), nn.Linear(64, 1))

    def quality(self, rgb: Tensor, features: list[Tensor]) -> Tensor:
        """(N, 1), from 0 to 1. Blur shows in the first map, and cover in the last."""
        exposure = _contrast(rgb).flatten(1).sqrt()
        means = [features[0].mean((2, 3)), features[-2].mean((2, 3)), exposure]
        return self.rate(torch.cat(means, 1)).sigmoid()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(rgb)
        return features[-1], self.quality(rgb, features)


class SmallEmbedder(Staged):
    """The network in the embedder folders and the checkpoints that release 0.2.0 stored."""

    crop, widths = Template((64, 64), ((32.0, 28.0), (32.0, 50.0))), (32, 64, 128)

    def __init__(self) -> None:
        super().__init__(
            [stage(3, 32, 1), stage(32, 64, 2), stage(64, 128, 2), stage(128, 192, 1)],
            nn.Sequential(nn.Flatten(), nn.Linear(192 * 16, 256), nn.BatchNorm1d(256)),
        )


class _WeighPlaces(nn.Conv2d):
    """A depthwise convolution over the whole map. torch's own has a slow gradient on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(input)
        return (input * self.weight.transpose(0, 1).to(input.dtype)).sum((2, 3), keepdim=True)


class _Standardize(nn.Module):
    """Gives each picture the same mean and contrast, so that exposure says nothing of identity."""

    def forward(self, rgb: Tensor) -> Tensor:
        return _centred(rgb) / _contrast(rgb)


def _centred(rgb: Tensor) -> Tensor:
    return rgb - rgb.mean((1, 2, 3), keepdim=True)


def _contrast(rgb: Tensor) -> Tensor:
    """The mean deviation, plus half a grey level for a picture that is flat."""
    return _centred(rgb).abs().mean((1, 2, 3), keepdim=True) + 1 / 255

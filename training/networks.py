"""The built-in detector and embedder. Both take float32 (N, 3, H, W) RGB in [-1, 1]."""

from torch import Tensor, nn

from ccfftool.geometry import Template

from .layers import Merge, conv, head, stage

EMBEDDER_CROP = Template((64, 64), ((32.0, 28.0), (32.0, 50.0)))


class Detector(nn.Module):
    """Faces 12 to 84 px tall, on a grid of stride 8, in ccfftool.detection's dense layout."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(conv(3, 16, 2), conv(16, 32, 2), conv(32, 32), stage(32, 48, 1))
        self.coarse = stage(48, 96, 2)
        self.merge = Merge(96, 48)
        self.head = head(48, 15)

    def forward(self, rgb: Tensor) -> Tensor:
        fine = self.fine(rgb)
        return self.head(self.merge(self.coarse(fine), fine))


class Staged(nn.Module):
    """A recogniser: some stages, then a projection to the embedding."""

    def __init__(self, stages: list[nn.Module], project: nn.Module) -> None:
        super().__init__()
        self.stages, self.project = nn.ModuleList(stages), project

    def features(self, rgb: Tensor) -> list[Tensor]:
        """Each stage's output, then the embedding."""
        outputs = [rgb]
        for layer in (*self.stages, self.project):
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def forward(self, rgb: Tensor) -> Tensor:
        return self.features(rgb)[-1]


class Embedder(Staged):
    def __init__(self) -> None:
        super().__init__(
            [stage(3, 32, 1), stage(32, 64, 2), stage(64, 128, 2), stage(128, 192, 1)],
            nn.Sequential(nn.Flatten(), nn.Linear(192 * 16, 256), nn.BatchNorm1d(256)),
        )

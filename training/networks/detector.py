"""The built-in detector. It takes float32 (N, 3, H, W) RGB in [-1, 1]."""

from torch import Tensor, nn

from .layers import Merge, conv, head, stage


class Detector(nn.Module):
    """Faces 12 to 84 px tall, on a grid of stride 8, in the dense layout of docs/models.md."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(conv(3, 16, 2), conv(16, 32, 2), conv(32, 32), stage(32, 48, 1))
        self.coarse = stage(48, 96, 2)
        self.merge = Merge(96, 48)
        self.head = head(48, 15)

    def features(self, rgb: Tensor) -> list[Tensor]:
        """The maps at strides 8 and 16, the two merged, and then the grid."""
        fine = self.fine(rgb)
        coarse = self.coarse(fine)
        merged = self.merge(coarse, fine)
        return [fine, coarse, merged, self.head(merged)]

    def forward(self, rgb: Tensor) -> Tensor:
        return self.features(rgb)[-1]

"""The built-in networks. All take float32 (N, 3, H, W) RGB in [-1, 1].

They use plain 3x3 convolutions, which run several times faster per FLOP than depthwise ones,
and widths that are multiples of 16.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.geometry import VIEW, Template

EMBEDDER_CROP = Template((64, 64), ((32.0, 28.0), (32.0, 50.0)))
# A view with more room behind the head, for faces that look right.
GENERATOR_CROP = Template((160, 128), ((96.0, 54.0), (96.0, 90.0)))
VIEW_LEFT = int(GENERATOR_CROP.points[0][0] - VIEW.points[0][0])
FLOW_SIDE = 32


def conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def head(inputs: int, outputs: int) -> nn.Conv2d:
    """An output layer that starts at zero."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def enlarge(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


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

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(fine + F.interpolate(self.narrow(coarse), scale_factor=2))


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


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            [stage(3, 32, 1), stage(32, 64, 2), stage(64, 128, 2), stage(128, 192, 1)]
        )
        self.project = nn.Sequential(nn.Flatten(), nn.Linear(192 * 16, 256), nn.BatchNorm1d(256))

    def features(self, rgb: Tensor) -> list[Tensor]:
        """Each stage's output, then the embedding."""
        outputs = [rgb]
        for layer in (*self.stages, self.project):
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def forward(self, rgb: Tensor) -> Tensor:
        return self.features(rgb)[-1]


def _cells(side: int) -> Tensor:
    """Where a view's cells lie in the generator's crop, as a sampling grid (1, 2, side, side)."""
    centres = (torch.arange(side) + 0.5) * VIEW.size[0] / side
    x, y = torch.meshgrid(centres + VIEW_LEFT, centres, indexing="xy")
    return (torch.stack([x / GENERATOR_CROP.size[0], y / GENERATOR_CROP.size[1]]) * 2 - 1)[None]


class Warp(nn.Module):
    """Samples the crop through a flow, into a view of `side` pixels."""

    cells: Tensor
    unit: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.factor = side // FLOW_SIDE
        self.register_buffer("cells", _cells(side), persistent=False)
        unit = 2 / torch.tensor(GENERATOR_CROP.size).view(1, 2, 1, 1)
        self.register_buffer("unit", unit, persistent=False)

    def forward(self, crop: Tensor, flow: Tensor) -> Tensor:
        grid = self.cells + enlarge(flow.float() * self.unit, self.factor)
        return F.grid_sample(
            crop.float(), grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
        )


class FlowNet(nn.Module):
    """Predicts the pose, and where each part of the frontal view lies in the crop.

    A flow is (N, 2, 32, 32), in pixels from where a frontal face would have that part. The first
    guess comes from the whole crop. A U-Net then sees the crop warped by it, and corrects it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            conv(3, 32, 2),
            stage(32, 48, 1),
            stage(48, 96, 1),
            conv(96, 128, 2),
            nn.Flatten(),
            nn.Linear(128 * 20, 192, bias=False),
            nn.BatchNorm1d(192),
            nn.ReLU(),
        )
        self.pose = nn.Linear(192, 3)
        self.guess = nn.Linear(192, 3 * 16 * 16)
        nn.init.zeros_(self.guess.weight)
        self.warp = Warp(2 * FLOW_SIDE)
        self.look, self.hint = conv(3, 32, 2, 4), nn.Conv2d(3, 32, 1)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 80, 1)])
        self.up = nn.ModuleList([Merge(80, 48), Merge(48, 32)])
        self.correct = head(32, 3)

    def forward(self, crop: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The flow, the logit of visibility, the pose in degrees, and the first guess's flow."""
        small = F.avg_pool2d(crop, 2)
        code = self.encode(small)
        guess = enlarge(self.guess(code).float().view(-1, 3, 16, 16), 2)
        rough = guess[:, :2] * 8
        fine = self.look(self.warp(small, rough.detach())) + self.hint(guess.detach())
        middle = self.down[0](fine)
        change = self.correct(self.up[1](self.up[0](self.down[1](middle), middle), fine)).float()
        pose = self.pose(code).float() * 30
        return rough + change[:, :2] * 2, guess[:, 2:] + change[:, 2:], pose, rough


class Refiner(nn.Module):
    """Blends a warped face with its mirror image, and paints what neither shows."""

    def __init__(self) -> None:
        super().__init__()
        self.look, self.hint = conv(6, 32, 2, 4), nn.Conv2d(5, 48, 1)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 96, 0), stage(96, 128, 2)])
        self.up = nn.ModuleList([Merge(128, 96), Merge(96, 48), Merge(48, 32)])
        self.blend, self.paint = head(48, 2), head(32, 12)

    def forward(self, warped: Tensor, flow: Tensor, visible: Tensor, turn: Tensor) -> Tensor:
        mirrored, seen = warped.flip(3), visible.sigmoid()
        hints = torch.cat([flow / 16, seen, seen.flip(3), turn.expand_as(seen)], 1)
        full = self.look(torch.cat([warped, mirrored], 1))
        half = self.down[0](full) + self.hint(hints)
        quarter = self.down[1](half)
        half = self.up[1](self.up[0](self.down[2](quarter), quarter), half)
        side, keep = self.blend(half).float().chunk(2, 1)
        own = (side + 6 * (seen - seen.flip(3)) + 2).sigmoid()
        keep = (keep + 3).sigmoid()
        weights = enlarge(torch.cat([keep * own, keep - keep * own], 1), 4)
        paint = F.pixel_shuffle(self.paint(self.up[2](half, full)), 2).float()
        return weights[:, :1] * warped + weights[:, 1:] * mirrored + paint * 0.25


class Generator(nn.Module):
    """Warp, mirror, refine: a crop that looks right, to its frontal view and its pose."""

    def __init__(self) -> None:
        super().__init__()
        self.flow, self.warp, self.refiner = FlowNet(), Warp(VIEW.size[0]), Refiner()

    def render(
        self, crop: Tensor, flow: Tensor, visible: Tensor, pose: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The view, and the plain warp that it was made from."""
        warped = self.warp(crop, flow)
        return self.refiner(warped, flow, visible, pose[:, :1, None, None] / 45), warped

    def forward(self, crop: Tensor) -> tuple[Tensor, Tensor]:
        flow, visible, pose, _ = self.flow(crop)
        # A face that is already frontal is passed through: any warp would only soften it.
        angle = torch.maximum(pose[:, :1].abs(), pose[:, 1:2].abs() * 0.6)
        need = ((angle - 3) / 3).clamp(0, 1)[..., None, None]
        view, warped = self.render(crop, flow * need, visible, pose)
        return warped + need * (view - warped), pose

"""The built-in networks. All take float32 (N, 3, H, W) RGB in [-1, 1].

They use plain 3x3 convolutions, which run several times faster per FLOP than depthwise ones,
and widths that are multiples of 16.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.geometry import VIEW, Template
from ccfftool.kernels import Size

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


def _resampling(old: int, new: int) -> Tensor:
    """The (old, new) matrix that enlarges a row bilinearly, or halves it."""
    at = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    return torch.from_numpy(np.maximum(1 - abs(np.arange(old)[:, None] - at), 0).astype("f"))


# With so few channels, runtimes resize, mirror and transpose far more slowly than they multiply
# matrices, so these are all written as products.
class Resize(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(self, old: Size, new: Size) -> None:
        super().__init__()
        self.register_buffer("columns", _resampling(old[0], new[0]), persistent=False)
        self.register_buffer("rows", _resampling(old[1], new[1]).T.contiguous(), persistent=False)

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


def _centres(side: int) -> Tensor:
    """The centres of `side` cells across a view, in its pixels."""
    return (torch.arange(side) + 0.5) * VIEW.size[0] / side


class Warp(nn.Module):
    """Samples the crop through a flow, into a view of `side` pixels."""

    cells: Tensor  # where a frontal face has each pixel of the view, as a sampling grid
    unit: Tensor
    rows: Tensor
    columns: Tensor  # enlarges a row of x and a row of y, and interleaves them

    def __init__(self, side: int) -> None:
        super().__init__()
        unit = 2 / torch.tensor(GENERATOR_CROP.size)
        centres = _centres(side)
        cells = torch.stack(torch.meshgrid(centres + VIEW_LEFT, centres, indexing="xy"), -1)
        enlarge = _resampling(FLOW_SIDE, side)
        columns = torch.einsum("cd,ij->cijd", torch.eye(2), enlarge).reshape(2 * FLOW_SIDE, -1)
        self.side = side
        self.register_buffer("cells", (cells * unit - 1).flatten(1), persistent=False)
        self.register_buffer("unit", unit.repeat(side), persistent=False)
        self.register_buffer("rows", enlarge.T.contiguous(), persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, crop: Tensor, flow: Tensor) -> Tensor:
        shift = self.rows @ (flow.transpose(1, 2).flatten(2) @ self.columns)
        grid = (self.cells + shift.float() * self.unit).view(-1, self.side, self.side, 2)
        return F.grid_sample(crop.float(), grid, padding_mode="border", align_corners=False)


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
        self.halve, self.enlarge = Resize(GENERATOR_CROP.size, (80, 64)), enlarger(16, FLOW_SIDE)
        self.warp = Warp(2 * FLOW_SIDE)
        self.look, self.hint = conv(3, 32, 2, 4), nn.Conv2d(3, 32, 1)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 80, 1)])
        self.up = nn.ModuleList([Merge(80, 48), Merge(48, 32)])
        self.correct = head(32, 3)

    def forward(self, crop: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The flow, the logit of visibility, the pose in degrees, and the first guess's flow."""
        small = self.halve(crop)
        code = self.encode(small.contiguous(memory_format=torch.channels_last))
        guess = self.enlarge(self.guess(code).view(-1, 3, 16, 16)).float()
        rough = guess[:, :2] * 8
        fine = self.look(self.warp(small, rough.detach())) + self.hint(guess.detach())
        middle = self.down[0](fine)
        change = self.correct(self.up[1](self.up[0](self.down[1](middle), middle), fine)).float()
        pose = self.pose(code).float() * 30
        return rough + change[:, :2] * 2, guess[:, 2:] + change[:, 2:], pose, rough


def face_oval(side: int) -> Tensor:
    """(1, 1, side, side) over a view: 1 on a typical face, fading to 0 just outside it."""
    axis = _centres(side)
    radius = torch.hypot((axis - 64) / 38, (axis[:, None] - 69) / 50)
    return ((1.1 - radius) / 0.3).clamp(0, 1)[None, None]


def turned_far(pose: Tensor) -> Tensor:
    """(N, 1, 1, 1): rises from 0 to 1 as the face turns far enough to hide its far cheek's edge."""
    return ((pose[:, :1, None, None] - 15) / 11).clamp(0, 1)


def far_side(pose: Tensor, side: int) -> Tensor:
    """(N, 1, side, side): how far each part of a view must come from the mirror image.

    On a turned face the flow folds over beside the far cheek, and shows a second face there.
    Below the mouth it reaches background sooner, so the mirrored part widens to the midline.
    """
    axis = _centres(side)
    low = ((axis[:, None] - 92) / 18).clamp(0, 1)
    return turned_far(pose) * ((axis - (78 - 14 * low)) / (16 - 10 * low)).clamp(0, 1)


class Refiner(nn.Module):
    """Looks at a half-size warp, and says how to finish the view.

    It nudges the flow, weighs the warp against its mirror image, and paints what neither shows.
    """

    mirror: Tensor
    reach: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.look, self.hint = conv(6, 32), nn.Conv2d(5, 48, 1)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 96, 0), stage(96, 128, 2)])
        self.up = nn.ModuleList([Merge(128, 96), Merge(96, 48), Merge(48, 32)])
        self.blend, self.paint, self.nudge = head(48, 2), head(32, 3), head(96, 2)
        self.enlarge = enlarger(FLOW_SIDE // 2, FLOW_SIDE)
        self.register_buffer("mirror", torch.eye(2 * FLOW_SIDE).flip(0), persistent=False)
        # Enough to trim hair and neck, but too little on the face to turn it back.
        self.register_buffer("reach", 16 - 13 * face_oval(FLOW_SIDE // 2), persistent=False)

    def forward(
        self, warped: Tensor, flow: Tensor, visible: Tensor, pose: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The nudge, the weights of the warp and of its mirror image, and the paint."""
        seen, turn = visible.sigmoid(), pose[:, :1, None, None] / 45
        hints = torch.cat([flow / 16, seen, seen.flip(3), turn.expand_as(seen)], 1)
        both = torch.cat([warped, warped @ self.mirror], 1)
        full = self.look(both.contiguous(memory_format=torch.channels_last))
        half = self.down[0](full) + self.hint(hints)
        quarter = self.down[1](half)
        quarter = self.up[0](self.down[2](quarter), quarter)
        half = self.up[1](quarter, half)

        side, keep = self.blend(half).float().chunk(2, 1)
        far = far_side(pose, FLOW_SIDE)
        own = (side + 6 * (seen - seen.flip(3)) + 2).sigmoid() * (1 - far)
        own = own + (1 - own) * far.flip(3)
        keep = (keep + 4).sigmoid()
        nudge = self.enlarge((self.nudge(quarter).float() * 0.25).tanh() * self.reach)
        nudge = nudge * turned_far(pose)  # a nearly frontal outline is right as it is
        paint = self.paint(self.up[2](half, full)).float() * 0.15
        return nudge, keep * own, keep - keep * own, paint


class Generator(nn.Module):
    """Warp, mirror, refine: a crop that looks right, to its frontal view and its pose."""

    mirror: Tensor

    def __init__(self) -> None:
        super().__init__()
        side = VIEW.size[0]
        self.flow, self.refiner, self.warp = FlowNet(), Refiner(), Warp(side)
        self.enlarge, self.twice = enlarger(FLOW_SIDE, side), enlarger(2 * FLOW_SIDE, side)
        self.register_buffer("mirror", torch.eye(side).flip(0), persistent=False)

    def render(
        self, crop: Tensor, flow: Tensor, visible: Tensor, pose: Tensor, need: Tensor | float = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The view, the plain warp that it was made from, and the nudge. `need` scales it all."""
        small = self.flow.warp(self.flow.halve(crop), flow)
        nudge, own, other, paint = self.refiner(small, flow, visible, pose)
        warped = self.warp(crop, (flow + nudge) * need)
        view = self.enlarge(1 + (own - 1) * need) * warped
        view = view + self.enlarge(other * need) * (warped @ self.mirror)
        return view + self.twice(paint * need), warped, nudge

    def forward(self, crop: Tensor) -> tuple[Tensor, Tensor]:
        flow, visible, pose, _ = self.flow(crop)
        # A face that is already frontal is passed through: any warp would only soften it.
        angle = torch.maximum(pose[:, :1].abs(), pose[:, 1:2].abs() * 0.6)
        need = ((angle - 3) / 3).clamp(0, 1)[..., None, None]
        return self.render(crop, flow, visible, pose, need)[0], pose

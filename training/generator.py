"""The built-in generator: warp, mirror, refine. It takes float32 (N, 3, H, W) RGB in [-1, 1]."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.geometry import OVAL_CENTRE, OVAL_RADII, VIEW, Template
from ccfftool.head import VERTICES

from .layers import Merge, Resize, conv, enlarger, head, idle, resampling, stage, together

# A view with more room behind the head, for faces that look right.
GENERATOR_CROP = Template((160, 128), ((96.0, 54.0), (96.0, 90.0)))
VIEW_LEFT = int(GENERATOR_CROP.points[0][0] - VIEW.points[0][0])
FLOW_SIDE = 32


def _centres(side: int) -> Tensor:
    """The centres of `side` cells across a view, in its pixels."""
    return (torch.arange(side) + 0.5) * VIEW.size[0] / side


def places(side: int) -> Tensor:
    """(side, side, 2): where a frontal face has each cell of its view, in the crop."""
    centres = _centres(side)
    return torch.stack(torch.meshgrid(centres + VIEW_LEFT, centres, indexing="xy"), -1)


class Warp(nn.Module):
    """Samples the crop through a flow, into a view of `side` pixels."""

    cells: Tensor  # where a frontal face has each pixel of the view, as a sampling grid
    unit: Tensor
    rows: Tensor
    columns: Tensor  # enlarges a row of x and a row of y, and interleaves them

    def __init__(self, side: int) -> None:
        super().__init__()
        unit = 2 / torch.tensor(GENERATOR_CROP.size)
        enlarge = resampling(FLOW_SIDE, side)
        columns = torch.einsum("cd,ij->cijd", torch.eye(2), enlarge).reshape(2 * FLOW_SIDE, -1)
        self.side = side
        self.register_buffer("cells", (places(side) * unit - 1).flatten(1), persistent=False)
        self.register_buffer("unit", unit.repeat(side), persistent=False)
        self.register_buffer("rows", enlarge.T.contiguous(), persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, crop: Tensor, flow: Tensor) -> Tensor:
        shift = self.rows @ (flow.transpose(1, 2).flatten(2) @ self.columns)
        grid = (self.cells + shift.float() * self.unit).view(-1, self.side, self.side, 2)
        return F.grid_sample(crop.float(), grid, padding_mode="border", align_corners=False)


class Seen(NamedTuple):
    """A flow is (N, 2, 32, 32), in pixels from where a frontal face would have that part."""

    flow: Tensor
    visible: Tensor  # (N, 1, 32, 32) logits
    pose: Tensor  # in degrees
    rough: Tensor  # the first guess at the flow
    shape: Tensor  # (N, 468, 3): the frontal face, less the mean face


class FlowNet(nn.Module):
    """Predicts the pose, and where each part of the frontal view lies in the crop.

    It takes the crop at half size. The first guess comes from the whole of that. A U-Net then
    sees the crop warped by it, and corrects it.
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
        self.shape = nn.Sequential(nn.Linear(192, 32), nn.Linear(32, 3 * VERTICES))
        for parameter in self.shape[1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, small: Tensor) -> Seen:
        code = self.encode(small.contiguous(memory_format=torch.channels_last))
        guess = self.enlarge(self.guess(code).view(-1, 3, 16, 16)).float()
        rough = guess[:, :2] * 8
        fine = self.look(self.warp(small, rough.detach())) + self.hint(guess.detach())
        middle = self.down[0](fine)
        change = self.correct(self.up[1](self.up[0](self.down[1](middle), middle), fine)).float()
        pose = self.pose(code).float() * 30
        shape = self.shape(code).float().view(-1, VERTICES, 3)
        return Seen(rough + change[:, :2] * 2, guess[:, 2:] + change[:, 2:], pose, rough, shape)


def face_radius(side: int) -> Tensor:
    """(side, side) over a view: 0 in the middle of a typical face, and 1 at its outline."""
    axis = _centres(side)
    return torch.hypot(
        (axis - OVAL_CENTRE[0]) / OVAL_RADII[0], (axis[:, None] - OVAL_CENTRE[1]) / OVAL_RADII[1]
    )


def face_oval(side: int) -> Tensor:
    """(1, 1, side, side) over a view: 1 on a typical face, fading to 0 just outside it."""
    return ((1.1 - face_radius(side)) / 0.3).clamp(0, 1)[None, None]


def turned_far(pose: Tensor) -> Tensor:
    """(N, 1, 1, 1): rises from 0 to 1 as the face turns far enough to hide its far cheek's edge.

    It rises fast, because a view that is half mirrored shows two outlines.
    """
    return ((pose[:, :1, None, None] - 18.5) / 1.5).clamp(0, 1)


class FarSide(nn.Module):
    """(N, 1, side, side): how far each part of a view must come from the mirror image.

    On a turned face the flow folds over beside the far cheek, and shows a second face there.
    Below the mouth it reaches background sooner, so the mirrored part widens to the midline.
    Toward full profile it does so all the way up.
    """

    cheek: Tensor
    whole: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        axis = _centres(side)
        low = ((axis[:, None] - 92) / 18).clamp(0, 1)
        cheek = ((axis - (78 - 14 * low)) / (16 - 10 * low)).clamp(0, 1)
        self.register_buffer("cheek", cheek, persistent=False)
        self.register_buffer("whole", ((axis - 63) / 6).clamp(0, 1) - cheek, persistent=False)

    def forward(self, pose: Tensor) -> Tensor:
        profile = ((pose[:, :1, None, None] - 42) / 18).clamp(0, 1)
        return turned_far(pose) * self.cheek + profile * self.whole


class Unsmear(nn.Module):
    """Limits how far a flow stretches the far cheek, until the mirror image replaces it.

    The true flow spreads the few pixels of that cheek's edge into a smear. This leaves the cheek
    a little narrow instead.
    """

    least: Tensor  # the flow's step from each cell to the next
    blur: Tensor
    steps: Tensor
    sums: Tensor
    across: Tensor

    def __init__(self) -> None:
        super().__init__()
        axis = _centres(FLOW_SIDE)
        stretch = 0.5 + 0.5 * ((axis[1:] - 76) / 24).clamp(0, 1)  # none, from the outline on
        sums = torch.ones(FLOW_SIDE, FLOW_SIDE).triu()[1:] * (axis[1:, None] > 72)
        blur = (-(((axis - axis[:, None]) / 9) ** 2)).softmax(1)
        self.register_buffer("least", (stretch - 1) * axis.diff(), persistent=False)
        self.register_buffer("blur", blur, persistent=False)
        self.register_buffer("steps", torch.eye(FLOW_SIDE).diff(dim=1), persistent=False)
        self.register_buffer("sums", sums, persistent=False)
        self.register_buffer("across", torch.eye(2)[0].view(2, 1, 1), persistent=False)

    def forward(self, seen: Seen) -> Seen:
        lack = self.blur @ F.relu(self.least - seen.flow[:, :1] @ self.steps)
        share = ((22.5 - seen.pose[:, :1, None, None]) / 2.5).clamp(0, 1)
        return seen._replace(flow=seen.flow + (lack @ self.sums).float() * share * self.across)


class Deep(nn.Module):
    """The part of the refiner that can draw: hair, ears and neck, and what a profile hides."""

    def __init__(self) -> None:
        super().__init__()
        self.whole = nn.Sequential(
            stage(128, 160, 1), head(160, 128, 1), nn.Upsample(scale_factor=2)
        )
        self.eighth, self.quarter, self.half_size = idle(128, 1), idle(96, 2), idle(48, 2)
        self.fine = head(32, 5)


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
        self.deep = Deep()
        self.enlarge = enlarger(FLOW_SIDE // 2, FLOW_SIDE)
        self.twice = enlarger(FLOW_SIDE, 2 * FLOW_SIDE)
        self.far = FarSide(FLOW_SIDE)
        self.register_buffer("mirror", torch.eye(2 * FLOW_SIDE).flip(0), persistent=False)
        # Enough to trim hair and neck, but too little on the face to turn it back.
        self.register_buffer("reach", 16 - 13 * face_oval(FLOW_SIDE // 2), persistent=False)

    def forward(self, warped: Tensor, given: Seen) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The nudge, the weights of the warp and of its mirror image, the paint, and its grain."""
        seen, turn, deep = given.visible.sigmoid(), given.pose[:, :1, None, None] / 45, self.deep
        hints = torch.cat([given.flow / 16, seen, seen.flip(3), turn.expand_as(seen)], 1)
        both = torch.cat([warped, warped @ self.mirror], 1)
        full = self.look(both.contiguous(memory_format=torch.channels_last))
        half = self.down[0](full) + self.hint(hints)
        quarter = self.down[1](half)
        eighth = self.down[2](quarter)
        quarter = deep.quarter(self.up[0](deep.eighth(eighth + deep.whole(eighth)), quarter))
        half = deep.half_size(self.up[1](quarter, half))
        full = self.up[2](half, full)

        side, keep = self.blend(half).float().chunk(2, 1)
        paint, kept, grain = together([self.paint, deep.fine], full).float().split([3, 1, 4], 1)
        far = self.far(given.pose)
        own = (side + 6 * (seen - seen.flip(3)) + 2).sigmoid() * (1 - far)
        own = self.twice(own + (1 - own) * far.flip(3))
        keep = (self.twice(keep + 4) + kept).sigmoid()
        nudge = self.enlarge((self.nudge(quarter).float() * 0.25).tanh() * self.reach)
        nudge = nudge * turned_far(given.pose)  # a nearly frontal outline is right as it is
        return nudge, keep * own, keep - keep * own, paint * 0.15, F.pixel_shuffle(grain, 2) * 0.03


class Rendering(NamedTuple):
    view: Tensor
    warped: Tensor  # the plain warp that the view was made from
    nudge: Tensor
    blend: Tensor  # (N, 2, 64, 64): the weights of the warp and of its mirror image


class Generator(nn.Module):
    """A crop that looks right, to the outputs that docs/models.md lists."""

    OUTPUTS = ("view", "pose", "source", "blend", "shape", "gate")
    mirror: Tensor
    places: Tensor
    unblended: Tensor

    def __init__(self) -> None:
        super().__init__()
        side = VIEW.size[0]
        self.flow, self.refiner, self.warp = FlowNet(), Refiner(), Warp(side)
        self.unsmear = Unsmear()
        self.enlarge, self.twice = enlarger(FLOW_SIDE, side), enlarger(2 * FLOW_SIDE, side)
        self.register_buffer("mirror", torch.eye(side).flip(0), persistent=False)
        self.register_buffer("places", places(FLOW_SIDE).permute(2, 0, 1)[None], persistent=False)
        self.register_buffer("unblended", torch.eye(2)[0].view(2, 1, 1), persistent=False)

    def render(
        self, crop: Tensor, small: Tensor, seen: Seen, gate: Tensor | float = 1
    ) -> Rendering:
        """`small` is the crop at half size, and `gate` scales all that the refiner does."""
        nudge, own, other, paint, grain = self.refiner(self.flow.warp(small, seen.flow), seen)
        nudge, weights = nudge * gate, torch.cat([own - 1, other], 1)
        warped = self.warp(crop, seen.flow + nudge)
        change = self.twice(own - 1) * warped + self.twice(other) * (warped @ self.mirror)
        view = warped + (change + self.twice(paint) + grain) * gate
        return Rendering(view, warped, nudge, self.unblended + weights * gate)

    def forward(self, crop: Tensor) -> tuple[Tensor, ...]:
        small = self.flow.halve(crop)
        seen = self.unsmear(self.flow(small))
        angle = torch.maximum(seen.pose[:, :1].abs(), seen.pose[:, 1:2].abs() * 0.6)[
            ..., None, None
        ]
        # A face that is already frontal is passed through: any warp would only soften it.
        seen = seen._replace(flow=seen.flow * ((angle - 3) / 3).clamp(0, 1))
        # And one that shows both cheeks needs only the warp.
        gate = ((angle - 17.5) / 1.5).clamp(0, 1)
        view, _, nudge, blend = self.render(crop, small, seen, gate)
        source = torch.cat([self.places + seen.flow + nudge, seen.visible.sigmoid()], 1)
        return view, seen.pose, source, blend, seen.shape, gate

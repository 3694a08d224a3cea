"""The built-in generator: warp, mirror, refine. It takes float32 (N, 3, H, W) RGB in [-1, 1]."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops.geometry import VIEW

from .flow import FLOW_SIDE, FlowNet, FlowPrediction, Warp, places
from .layers import Merge, conv, enlarger, head, idle, stage, together
from .outline import FarSide, Trim, Unsmear, face_oval, turned_far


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

    def forward(
        self, warped: Tensor, given: FlowPrediction
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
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
        self.mend = nn.Sequential(Unsmear(), Trim())
        self.enlarge, self.twice = enlarger(FLOW_SIDE, side), enlarger(2 * FLOW_SIDE, side)
        self.register_buffer("mirror", torch.eye(side).flip(0), persistent=False)
        self.register_buffer("places", places(FLOW_SIDE).permute(2, 0, 1)[None], persistent=False)
        self.register_buffer("unblended", torch.eye(2)[0].view(2, 1, 1), persistent=False)

    def render(
        self, crop: Tensor, small: Tensor, seen: FlowPrediction, gate: Tensor | float = 1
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
        seen = self.mend(self.flow(small))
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

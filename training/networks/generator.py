"""The generator: warp the photo, keep what can be trusted, and complete the head.

It takes float32 (N, 3, 192, 192) RGB in [-1, 1], and far below that past the photo's edge.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import canvas
from .canvas import SIDE, VIEW_SIDE, Blur, Spread, ramp
from .completion import Completion, Matte, Shown
from .flow import FLOW_SIDE, FlowNet, FlowPrediction, Warp, places
from .layers import Resize, enlarger
from .trust import HALF, Masks, Trust

PITCH_WEIGHT = 0.6  # a nod hides less of a face than a turn does
WARPED_FROM = (3, 6)  # degrees. Below them the photo is passed through: a warp would only soften it
COMPLETED_FROM = (13, 17)  # below these a face shows both cheeks, and needs only the warp


class Small(NamedTuple):
    """A crop at half size."""

    picture: Tensor  # past the photo's edge it is a blur of what lies within
    inside: Tensor


class Backdrop(nn.Module):
    """What lies behind the person, out of focus, and blurred further where they hid it."""

    def __init__(self) -> None:
        super().__init__()
        quarter = SIDE // 4
        self.grow, self.shrink = Blur(HALF, quarter, 4), Resize((HALF, HALF), (quarter, quarter))
        self.spread, self.enlarge = Spread(quarter, quarter, 6), enlarger(quarter, HALF)

    def forward(self, small: Small, person: Tensor) -> Tensor:
        known = ramp(self.grow(torch.maximum(person, 1 - small.inside)), 0.25, 0.03)
        return self.enlarge(self.spread(self.shrink(small.picture), known))


class Generator(nn.Module):
    """A crop that looks right, to the outputs that docs/models.md lists."""

    OUTPUTS = ("view", "pose", "source", "blend", "shape", "gate", "painted", "canvas")
    places: Tensor
    unblended: Tensor
    face: Tensor  # averages a `blend` over the face

    def __init__(self) -> None:
        super().__init__()
        self.flow, self.matte, self.completion = FlowNet(), Matte(), Completion()
        self.fill = Spread(HALF, HALF, 4)
        self.trust, self.backdrop = Trust(), Backdrop()
        self.warp, self.warp_wide = Warp(VIEW_SIDE), Warp(HALF, whole_canvas=True)
        self.warp_coarse = Warp(FLOW_SIDE)
        self.register_buffer("places", places(FLOW_SIDE).permute(2, 0, 1)[None], persistent=False)
        self.register_buffer("unblended", torch.eye(2)[0].view(2, 1, 1), persistent=False)
        face = canvas.in_view(canvas.face_radius(HALF) < 0.9).reshape(-1, 1)
        self.register_buffer("face", face / face.sum(), persistent=False)

    def small(self, crop: Tensor) -> Small:
        with canvas.full_precision(crop):
            halved = F.avg_pool2d(crop, 2)
            inside = canvas.eroded(ramp(halved[:, 1:2], -1.2, -1.1))
            return Small(self.fill(halved.clamp(min=-1), inside), inside)

    def seen(self, small: Small) -> tuple[FlowPrediction, Tensor]:
        """The flow to use, and how far the head is turned, as (N, 1, 1, 1) degrees."""
        seen = self.flow(small.picture)
        yaw, pitch = seen.pose[:, :1, None, None].abs(), seen.pose[:, 1:2, None, None].abs()
        angle = torch.maximum(yaw, pitch * PITCH_WEIGHT)
        return seen._replace(flow=seen.flow * ramp(angle, *WARPED_FROM)), angle

    def shown(
        self, crop: Tensor, small: Small, seen: FlowPrediction, matte: Tensor
    ) -> tuple[Shown, Masks]:
        with canvas.full_precision(crop):
            layers = torch.cat([small.picture, small.inside, matte], 1)
            wide, inside, person = self.warp_wide(layers, seen.flow).split([3, 1, 1], 1)
            visible = self.warp_wide.enlarged(seen.visible.sigmoid())
            yaw = seen.pose[:, :1, None, None]
            masks = self.trust(
                canvas.eroded(ramp(inside, 0.5, 0.9)), ramp(person, 0, 1), visible, yaw
            )
            view = self.warp(crop, seen.flow).clamp(min=-1)
            hint = torch.cat([wide * masks.hinted, masks.hinted], 1)
            return Shown(view, wide, masks.kept, hint, self.backdrop(small, matte.sigmoid())), masks

    def forward(self, crop: Tensor) -> tuple[Tensor, ...]:
        small = self.small(crop)
        seen, angle = self.seen(small)
        # A photo that ends within the view is completed too, however frontal it is.
        beyond = (1 - self.warp_coarse(small.inside, seen.flow)).amax((2, 3), keepdim=True)
        gate = torch.maximum(ramp(angle, *COMPLETED_FROM), ramp(beyond, 0, 0.01))

        shown, _ = self.shown(crop, small, seen, self.matte(small.picture))
        made = self.completion(shown)
        view = shown.view + (made.view - shown.view) * gate
        blend = self.unblended + (made.blend - self.unblended) * gate
        source = torch.cat([self.places + seen.flow, seen.visible.sigmoid()], 1)
        painted = (1 - blend[:, 0].flatten(1)) @ self.face
        drawn = 1 - shown.kept
        wide = torch.cat([made.around * drawn, drawn], 1) * gate
        return view, seen.pose, source, blend, seen.shape, gate, painted, wide

"""The generator's second half: it completes a head from the parts that can be trusted."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import canvas
from .canvas import SIDE, VIEW_SIDE, Blur, FarRim, in_canvas, in_view
from .layers import Merge, Residual, conv, enlarger, head, stage
from .trust import HALF

HINT_BLUR = 4.5  # pixels
OUTLINE_SHARPNESS = 2  # an outline that is in doubt is drawn in one place, not as a haze


class Matte(nn.Module):
    """From a half-size crop, logits (N, 1, 96, 96) of where the person is."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = conv(3, 32, 4, 6)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 64, 2)])
        self.up = nn.ModuleList([Merge(64, 48), Merge(48, 32)])
        self.out = head(32, 16, 1)

    def forward(self, small: Tensor) -> Tensor:
        fine = self.fine(small.contiguous(memory_format=torch.channels_last))
        middle = self.down[0](fine)
        fine = self.up[1](self.up[0](self.down[1](middle), middle), fine)
        return F.pixel_shuffle(self.out(fine).float(), 4)


class Shown(NamedTuple):
    """What the completion works from. All but `view` are over the canvas, at half size."""

    view: Tensor  # the warp, at full size
    wide: Tensor  # the warp again
    kept: Tensor
    hint: Tensor  # a picture, and then a mask of its part that may be looked at, blurred
    backdrop: Tensor


class Completed(NamedTuple):
    view: Tensor
    around: Tensor  # what to draw wherever the canvas is not kept, at half size
    blend: Tensor  # (N, 2, 64, 64): the weights of the warp and of its mirror image
    mattes: tuple[Tensor, Tensor]  # logits of the head's place, in the view and in the canvas


class Completion(nn.Module):
    """A U-Net. Its coarse levels cover the canvas, and its fine ones only the view."""

    mirror: Tensor
    half_mirror: Tensor
    hint_mirror: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.blur = Blur(HALF, SIDE // 8, HINT_BLUR)
        self.rim = FarRim(VIEW_SIDE // 2, 6)
        self.look, self.hint = conv(8, 32), conv(8, 96)
        self.place = nn.Parameter(torch.zeros(1, 96, SIDE // 8, SIDE // 8))
        self.down = nn.ModuleList(
            [stage(32, 48, 0), stage(48, 96, 0), stage(96, 128, 0), stage(128, 160, 1)]
        )
        self.whole = nn.Sequential(
            conv(160, 128, 2), nn.Flatten(), nn.Linear(128 * 9, 256), nn.ReLU(),
            nn.Linear(256, 64 * 36), nn.Unflatten(1, (64, 6, 6)), conv(64, 160),
        )  # fmt: skip
        self.up = nn.ModuleList([Merge(160, 128), Merge(96, 48), Merge(48, 32)])
        self.into_view = Merge(128, 96)
        self.deepen = nn.ModuleList([conv(128, 128), Residual(96), Residual(48)])
        self.around, self.coarse, self.fine = head(128, 64, 1), head(48, 7), head(32, 10)
        self.to_wide, self.to_half = enlarger(SIDE // 4, HALF), enlarger(32, 64)
        self.to_full = enlarger(64, VIEW_SIDE)
        for name, side in (("mirror", VIEW_SIDE), ("half_mirror", 64), ("hint_mirror", SIDE // 8)):
            self.register_buffer(name, torch.eye(side).flip(0), persistent=False)

    def forward(self, shown: Shown) -> Completed:
        with canvas.full_precision(shown.view):
            kept = in_view(shown.kept)
            near = torch.cat([in_view(shown.wide) * kept, kept], 1)
            mirrored = near @ self.half_mirror
            sums = self.blur(shown.hint)
            hint = torch.cat([sums[:, :3] / (sums[:, 3:] + 0.05), sums[:, 3:]], 1)
            both = torch.cat([near, mirrored], 1), torch.cat([hint, hint @ self.hint_mirror], 1)
        around, coarse, fine = self._drawn(*both)
        with canvas.full_precision(shown.view):
            return self._composed(shown, kept, mirrored[:, 3:], around, coarse, fine)

    def _drawn(self, near: Tensor, hint: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        half = self.look(near.contiguous(memory_format=torch.channels_last))
        quarter = self.down[0](half)
        eighth = self.hint(hint.contiguous(memory_format=torch.channels_last))
        eighth = eighth + in_canvas(self.down[1](quarter)) + self.place.to(eighth.dtype)
        sixteenth = self.down[2](eighth)
        least = self.down[3](sixteenth)
        sixteenth = self.deepen[0](self.up[0](least + self.whole(least), sixteenth))
        eighth = in_view(self.into_view.joined(sixteenth, eighth))
        eighth = self.deepen[1](self.into_view.mix(eighth))
        quarter = self.deepen[2](self.up[1](eighth, quarter))
        half = self.up[2](quarter, half)
        return self.around(sixteenth).float(), self.coarse(quarter).float(), self.fine(half).float()

    def _composed(
        self,
        shown: Shown,
        kept: Tensor,
        mirrored: Tensor,
        around: Tensor,
        coarse: Tensor,
        fine: Tensor,
    ) -> Completed:
        colour, matte = self.to_wide(F.pixel_shuffle(around, 4)).split([3, 1], 1)
        wide = (
            shown.backdrop + (colour * 0.3 - shown.backdrop) * (matte * OUTLINE_SHARPNESS).sigmoid()
        )

        paint, tint, outline = self.to_half(coarse).split([3, 3, 1], 1)
        # The finest detail is grey. In colour, the critic is answered with a coloured weave.
        grain, detail, own, other, edge = fine.split([4, 3, 1, 1, 1], 1)
        paint, outline = paint + detail * 0.5, outline + edge
        solid = (outline * OUTLINE_SHARPNESS).sigmoid()
        # A far cheek is in another light than the mirror image that takes over, so it fades out.
        own = kept * (1 - self.rim(kept)) * ((own + 2).sigmoid() * 1.1).clamp(max=1)
        drawn = (1 - own) * solid
        other = drawn * mirrored * other.sigmoid()
        rest = (drawn - other) * paint * 0.3 + (1 - own - drawn) * in_view(shown.backdrop)
        rest = rest + tint * solid * 0.05
        full = self.to_full(torch.cat([rest, own, other, solid - own * solid], 1))
        view = full[:, :3] + full[:, 3:4] * shown.view + full[:, 4:5] * (shown.view @ self.mirror)
        view = view + F.pixel_shuffle(grain, 2) * full[:, 5:] * 0.1
        return Completed(view, wide, torch.cat([own, other], 1), (outline, matte))

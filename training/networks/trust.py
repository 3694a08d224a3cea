"""Which parts of a warped photo the generator may keep, and which it may only take a hint from.

The masks are hard. A network would divide a soft one out, and learn from what lies under it.
They include a profile's eye, midline and outline, poor as those are: hiding any one of them costs
one or two points on CFP. The completion learns to mend them.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import canvas
from .canvas import ramp

HALF = canvas.SIDE // 2  # the masks' side
# Each limit is given as (yaw, value) points, and is level before the first and after the last.
# How far the photo is kept past the midline, in pixels. Beyond it the flow folds over.
FAR_SIDE = ((10, 100), (15, 42), (20, 30), (26, 25), (32, 20), (40, 4), (57, 1))
# How far out it is kept, where the face's outline is 1. Ears and hair are stretched further out.
RADIUS = ((20, 3.5), (30, 1.5), (40, 1.15), (57, 1.05))
HINTED_FAR_SIDE = ((22, 100), (32, 40), (42, 6), (57, 0))
LOSES_BACKGROUND = (20, 30)  # degrees of yaw
NEAR_CHEEK = (45.0, 70.0), (13.0, 28.0)  # its centre and radii


class Masks(NamedTuple):
    """Each is (N, 1, 96, 96) over the canvas."""

    kept: Tensor
    hinted: Tensor


def _limit(yaw: Tensor, points: tuple[tuple[float, float], ...]) -> Tensor:
    steps = pairwise(points)
    changes = [ramp(yaw, start, end) * (after - before) for (start, before), (end, after) in steps]
    return sum(changes[1:], changes[0]) + points[0][1]


def person_only(person: Tensor, yaw: Tensor) -> Tensor:
    """1 on the person. On the background it falls to 0 as the head turns."""
    return 1 - ramp(yaw, *LOSES_BACKGROUND) * (1 - person)


class Trust(nn.Module):
    across: Tensor
    radius: Tensor
    cheek: Tensor  # this lies on the person at any angle, whatever a matte says

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("across", canvas.cells(HALF)[0] - canvas.VIEW_SIDE / 2, False)
        self.register_buffer("radius", canvas.face_radius(HALF), False)
        self.register_buffer("cheek", ramp(canvas.oval(HALF, *NEAR_CHEEK), 1, 0.9), False)

    def forward(self, inside: Tensor, person: Tensor, visible: Tensor, yaw: Tensor) -> Masks:
        """The first three are warped onto the canvas, and `yaw` is (N, 1, 1, 1)."""
        region = torch.minimum(
            ramp(_limit(yaw, FAR_SIDE) - self.across, -1, 1),
            ramp(_limit(yaw, RADIUS) - self.radius, -0.03, 0.03),
        )
        person = torch.maximum(person, self.cheek)
        kept = region * ramp(visible, 0.45, 0.55) * person_only(person, yaw)
        hinted = ramp(_limit(yaw, HINTED_FAR_SIDE) - self.across, -1, 1) * person
        return Masks(kept * inside, hinted * inside)

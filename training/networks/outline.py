"""Fixed rules for the built-in generator, at a face's outline, where its flow is least right."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops import geometry

from .flow import FLOW_SIDE, FlowPrediction, centres


def face_radius(side: int) -> Tensor:
    return torch.from_numpy(geometry.face_radius(side)).float()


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
    Above the brows and below the mouth it reaches background sooner, so the mirrored part widens
    to the midline there. As the head turns further, it does so beside the mouth, then everywhere.
    """

    cheek: Tensor
    mouth: Tensor
    whole: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        axis = centres(side)

        def widened(below: float) -> Tensor:
            ends = (torch.maximum(42 - axis, axis - below)[:, None] / 18).clamp(0, 1)
            return ((axis - (78 - 14 * ends)) / (16 - 10 * ends)).clamp(0, 1)

        self.register_buffer("cheek", widened(92), persistent=False)
        self.register_buffer("mouth", widened(74) - widened(92), persistent=False)
        self.register_buffer("whole", ((axis - 63) / 6).clamp(0, 1) - widened(74), persistent=False)

    def forward(self, pose: Tensor) -> Tensor:
        yaw = pose[:, :1, None, None]
        half, profile = ((yaw - 24) / 7).clamp(0, 1), ((yaw - 40) / 16).clamp(0, 1)
        return turned_far(pose) * self.cheek + half * self.mouth + profile * self.whole


class Trim(nn.Module):
    """Squeezes the back of a half-turned head, which its mirror image would make too wide.

    The refiner learns this for faces turned further, from the studio pairs.
    """

    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        pixels = 16 * ((46 - centres(FLOW_SIDE)) / 30).clamp(0, 1.07) ** 2
        self.register_buffer("shift", -pixels * torch.eye(2)[0].view(2, 1, 1), persistent=False)

    def forward(self, seen: FlowPrediction) -> FlowPrediction:
        share = turned_far(seen.pose) * ((50 - seen.pose[:, :1, None, None]) / 12).clamp(0, 1)
        return seen._replace(flow=seen.flow + share * self.shift)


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
        axis = centres(FLOW_SIDE)
        stretch = 0.5 + 0.5 * ((axis[1:] - 76) / 24).clamp(0, 1)  # none, from the outline on
        sums = torch.ones(FLOW_SIDE, FLOW_SIDE).triu()[1:] * (axis[1:, None] > 72)
        blur = (-(((axis - axis[:, None]) / 9) ** 2)).softmax(1)
        self.register_buffer("least", (stretch - 1) * axis.diff(), persistent=False)
        self.register_buffer("blur", blur, persistent=False)
        self.register_buffer("steps", torch.eye(FLOW_SIDE).diff(dim=1), persistent=False)
        self.register_buffer("sums", sums, persistent=False)
        self.register_buffer("across", torch.eye(2)[0].view(2, 1, 1), persistent=False)

    def forward(self, seen: FlowPrediction) -> FlowPrediction:
        lack = self.blur @ F.relu(self.least - seen.flow[:, :1] @ self.steps)
        share = ((22.5 - seen.pose[:, :1, None, None]) / 2.5).clamp(0, 1)
        return seen._replace(flow=seen.flow + (lack @ self.sums).float() * share * self.across)

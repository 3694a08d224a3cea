"""The built-in generator's first half: the pose, and the flow that warps a face to the front."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.face3d.head import VERTICES
from ccfftool.ops.geometry import VIEW, Template

from .layers import Merge, Resize, conv, enlarger, head, resampling, stage

# A view with more room behind the head, for faces that look right.
GENERATOR_CROP = Template((160, 128), ((96.0, 54.0), (96.0, 90.0)))
VIEW_LEFT = int(GENERATOR_CROP.points[0][0] - VIEW.points[0][0])
FLOW_SIDE = 32


def centres(side: int) -> Tensor:
    """The centres of `side` cells across a view, in its pixels."""
    return (torch.arange(side) + 0.5) * VIEW.size[0] / side


def places(side: int) -> Tensor:
    """(side, side, 2): where a frontal face has each cell of its view, in the crop."""
    axis = centres(side)
    return torch.stack(torch.meshgrid(axis + VIEW_LEFT, axis, indexing="xy"), -1)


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


class FlowPrediction(NamedTuple):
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

    def forward(self, small: Tensor) -> FlowPrediction:
        code = self.encode(small.contiguous(memory_format=torch.channels_last))
        guess = self.enlarge(self.guess(code).view(-1, 3, 16, 16)).float()
        rough = guess[:, :2] * 8
        fine = self.look(self.warp(small, rough.detach())) + self.hint(guess.detach())
        middle = self.down[0](fine)
        change = self.correct(self.up[1](self.up[0](self.down[1](middle), middle), fine)).float()
        pose = self.pose(code).float() * 30
        shape = self.shape(code).float().view(-1, VERTICES, 3)
        return FlowPrediction(
            rough + change[:, :2] * 2, guess[:, 2:] + change[:, 2:], pose, rough, shape
        )

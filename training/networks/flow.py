"""The built-in generator's first half: the pose, and the flow that warps a face to the front."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.face3d.head import VERTICES

from . import canvas
from .canvas import LEFT, SIDE, TOP, VIEW_SIDE
from .layers import Merge, conv, enlarger, head, sampling, stage

FLOW_SIDE = 32


def places(side: int) -> Tensor:
    """(side, side, 2): where a frontal face has each cell of its view, in the crop."""
    axis = (torch.arange(side) + 0.5) * VIEW_SIDE / side
    return torch.stack(torch.meshgrid(axis + LEFT, axis + TOP, indexing="xy"), -1)


class Warp(nn.Module):
    """Samples the crop through a flow, into a view or a whole canvas of `side` pixels.

    Around the view, the flow at its edge holds.
    """

    cells: Tensor  # where a frontal face has each pixel, as a sampling grid
    rows: Tensor
    columns: Tensor
    pairs: Tensor  # enlarges a row of x and a row of y, and interleaves them

    def __init__(self, side: int, whole_canvas: bool = False) -> None:
        super().__init__()
        corner = torch.tensor([LEFT, TOP])
        spots = canvas.cells(side).permute(1, 2, 0) + corner if whole_canvas else places(side)
        in_view = (spots - corner) / VIEW_SIDE
        columns, rows = sampling(FLOW_SIDE, in_view[0, :, 0]), sampling(FLOW_SIDE, in_view[:, 0, 1])
        pairs = torch.einsum("cd,ij->cijd", torch.eye(2), columns).reshape(2 * FLOW_SIDE, -1)
        self.side = side
        self.register_buffer("cells", (spots * 2 / SIDE - 1).flatten(1), persistent=False)
        self.register_buffer("rows", rows.T.contiguous(), persistent=False)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("pairs", pairs, persistent=False)

    def enlarged(self, planes: Tensor) -> Tensor:
        """Planes that are laid out as a flow is, at each of the pixels that this makes."""
        return self.rows @ (planes @ self.columns)

    def forward(self, crop: Tensor, flow: Tensor) -> Tensor:
        shift = self.rows @ (flow.transpose(1, 2).flatten(2) @ self.pairs)
        grid = (self.cells + shift.float() * (2 / SIDE)).view(-1, self.side, self.side, 2)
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

    It takes the crop at half size. The first guess comes from the view's part of that, and the back
    of the head. A U-Net then sees the crop warped by the guess, and corrects it.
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
        self.enlarge, self.warp = enlarger(16, FLOW_SIDE), Warp(2 * FLOW_SIDE)
        self.look, self.hint = conv(3, 32, 2, 4), nn.Conv2d(3, 32, 1)
        self.down = nn.ModuleList([stage(32, 48, 0), stage(48, 80, 1)])
        self.up = nn.ModuleList([Merge(80, 48), Merge(48, 32)])
        self.correct = head(32, 3)
        self.shape = nn.Sequential(nn.Linear(192, 32), nn.Linear(32, 3 * VERTICES))
        for parameter in self.shape[1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, small: Tensor) -> FlowPrediction:
        head = small[..., TOP // 2 : (TOP + VIEW_SIDE) // 2, : (LEFT + VIEW_SIDE) // 2]
        code = self.encode(head.contiguous(memory_format=torch.channels_last))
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

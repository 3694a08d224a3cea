"""The generator's canvas: a square that holds the whole head, with the view inside it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops.geometry import OVAL_CENTRE, OVAL_RADII, VIEW, Template

from .layers import Resize

CANVAS = Template((192, 192), ((96.0, 94.0), (96.0, 130.0)))
SIDE, VIEW_SIDE = CANVAS.size[0], VIEW.size[0]
LEFT, TOP = (int(a - b) for a, b in zip(CANVAS.points[0], VIEW.points[0], strict=True))
# The grey level of a crop past its photo's edge. It is so far below black that it shows in any
# pixel that it touches, and it still fits float16 once normalised.
OUTSIDE = -100_000


def in_view(canvas: Tensor) -> Tensor:
    """The view's part of a canvas of any resolution."""
    left, top, side = (n * canvas.shape[-1] // SIDE for n in (LEFT, TOP, VIEW_SIDE))
    return canvas[..., top : top + side, left : left + side]


def in_canvas(view: Tensor) -> Tensor:
    """The reverse, with zeros around the view."""
    margins = LEFT, SIDE - VIEW_SIDE - LEFT, TOP, SIDE - VIEW_SIDE - TOP
    return F.pad(view, [n * view.shape[-1] // VIEW_SIDE for n in margins])


def cells(side: int) -> Tensor:
    """(2, side, side): the x and y of a canvas's cells, in the view's pixels."""
    axis = (torch.arange(side) + 0.5) * SIDE / side
    return torch.stack(torch.meshgrid(axis - LEFT, axis - TOP, indexing="xy"))


def oval(side: int, centre: tuple[float, float], radii: tuple[float, float]) -> Tensor:
    """(side, side) over a canvas: 0 at a point of the view, and 1 on an ellipse around it."""
    x, y = ((at - c) / r for at, c, r in zip(cells(side), centre, radii, strict=True))
    return torch.hypot(x, y)


def face_radius(side: int) -> Tensor:
    return oval(side, OVAL_CENTRE, OVAL_RADII)


def ramp(value: Tensor, start: float, end: float) -> Tensor:
    """0 at `start`, and 1 from `end` on."""
    return ((value - start) * (1 / (end - start))).clamp(0, 1)


def full_precision(picture: Tensor) -> AbstractContextManager[object]:
    """For work on pixels and places, which bfloat16 would round by more than a level or a pixel."""
    if torch.compiler.is_exporting():
        return nullcontext()
    return torch.autocast(picture.device.type, enabled=False)


def eroded(mask: Tensor) -> Tensor:
    return -F.max_pool2d(-mask, 3, 1, 1)


def marked(picture: Tensor, inside: Tensor) -> Tensor:
    """A picture in [-1, 1] as the generator is given it, where its photo covers only `inside`."""
    return torch.where(inside > 0.5, picture, OUTSIDE / 127.5 - 1)


class Blur(nn.Module):
    """A Gaussian blur of `sigma` canvas pixels, from `old` cells across to `new`."""

    weights: Tensor

    def __init__(self, old: int, new: int, sigma: float) -> None:
        super().__init__()
        gaps = (cells(old)[0, 0, :, None] - cells(new)[0, 0]) / sigma
        weights = (-gaps.square() / 2).softmax(0)
        self.register_buffer("weights", weights * (weights > 1e-4), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.weights.T @ (x @ self.weights)


class Spread(nn.Module):
    """Fills a picture's gaps from around them, the more blurred the further in."""

    def __init__(self, old: int, new: int, sigma: float) -> None:
        super().__init__()
        coarse = SIDE // 8
        self.near = Blur(old, coarse, sigma)
        self.middle, self.far = Blur(coarse, coarse, 16), Blur(coarse, coarse, 50)
        self.enlarge = Resize((coarse, coarse), (new, new))

    def forward(self, picture: Tensor, known: Tensor) -> Tensor:
        near = self.near(torch.cat([picture * known, known], 1))
        sums = near * 60 + self.middle(near) * 10 + self.far(near)
        spread = sums[:, :3] / (sums[:, 3:] + 0.004)  # with nothing known, it is grey
        return picture * known + self.enlarge(spread) * (1 - known)


class FarRim(nn.Module):
    """On the far half, it rises to 1 over the last `width` cells of what is kept, and stays so."""

    ahead: Tensor
    far: Tensor

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        columns = torch.arange(side)
        gaps = columns[:, None] - columns
        window = ((gaps >= 0) & (gaps < width)).float()
        self.register_buffer("ahead", window / window.sum(0), persistent=False)
        self.register_buffer("far", ramp(columns - side / 2, 0, width / 2), persistent=False)

    def forward(self, kept: Tensor) -> Tensor:
        return (1 - kept @ self.ahead) * self.far

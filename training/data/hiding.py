"""Makes a frontal face look as a warped turned face does, and gives the view to aim for."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops.geometry import OVAL_CENTRE

from ..networks import canvas
from ..networks.canvas import SIDE, VIEW_SIDE, Blur, in_view, ramp
from ..networks.completion import Shown
from ..networks.generator import Generator
from ..networks.trust import HALF, Masks, person_only

NEAR_EYE, EYE_RADII = (47.5, 54.0), (10.0, 4.5)
COVERED = 0.12  # the share of faces that get something held before their near side


class Lesson(NamedTuple):
    shown: Shown
    view: Tensor
    wide: Tensor
    person: Tensor  # this and the next are over the canvas, at half size
    known: Tensor


class Hiding(nn.Module):
    cells: Tensor
    radius: Tensor
    symmetric: Tensor
    midline: Tensor
    silhouette: Tensor
    eyelids: Tensor  # how far above or below its middle each pixel of the near eye lies

    def __init__(self) -> None:
        super().__init__()
        self.light, self.soften = Blur(SIDE, SIDE, 5), Blur(SIDE, SIDE, 1.5)
        self.rim = canvas.FarRim(SIDE, 14)
        far_eye = canvas.oval(SIDE, (VIEW_SIDE - NEAR_EYE[0], NEAR_EYE[1]), EYE_RADII)
        # A mirrored eye would look the other way.
        symmetric = ramp(canvas.face_radius(SIDE), 0.95, 0.75) * ramp(far_eye, 0.7, 1)
        across = canvas.cells(SIDE)[0] - VIEW_SIDE / 2
        self.register_buffer(
            "cells", canvas.cells(SIDE) - torch.tensor(OVAL_CENTRE).view(2, 1, 1), False
        )
        self.register_buffer("radius", canvas.face_radius(SIDE), False)
        self.register_buffer("symmetric", symmetric, False)
        self.register_buffer("midline", ramp(across, -14, -3), False)
        self.register_buffer("silhouette", ramp(across, -4, -1), False)
        near_eye = ramp(canvas.oval(SIDE, NEAR_EYE, EYE_RADII), 2, 0.7)
        self.register_buffer("eyelids", (canvas.cells(SIDE)[1] - NEAR_EYE[1]) * near_eye, False)

    def forward(
        self, network: Generator, photo: Tensor, masks: Tensor, turned: Masks, yaw: Tensor
    ) -> Lesson:
        """`masks` holds where the photo reaches and the person is. `turned` is another face's."""
        inside, person = F.avg_pool2d(masks, 2).split(1, 1)
        small = network.small(canvas.marked(photo, masks[:, :1]))
        backdrop, solid = network.backdrop(small, person), ramp(person, 0.5, 0.75)
        kept = turned.kept * small.inside * person_only(solid, yaw)

        own, matte, behind = map(_doubled, (kept, ramp(person, 0.25, 0.75), backdrop))
        covered = self._covered(photo)
        # No face is symmetric to the pixel, and a loss that asked for the rest would blur it.
        mirrored = photo.flip(3) + self.light(photo - photo.flip(3))
        head = photo.lerp(mirrored, self.soften(self.symmetric * own.flip(3) * (1 - own)))
        wanted = behind.lerp(head, matte).lerp(covered, own)

        seen = self._shaded(self._edge_on(self._squinting(covered, yaw), yaw), own, yaw)
        wide = F.avg_pool2d(seen, 2)
        hinted = solid * small.inside
        hint = self._pulled(torch.cat([wide * hinted, hinted], 1), yaw) * turned.hinted
        shown = Shown(in_view(seen), wide, kept, hint, backdrop)
        return Lesson(shown, in_view(wanted), F.avg_pool2d(wanted, 2), person, inside.floor())

    def _covered(self, photo: Tensor) -> Tensor:
        """With a hand or a microphone, which must not be mirrored. Part of another photo serves."""
        x, y, width, height, chance, plain = torch.rand(6, len(photo), 1, 1, 1, device=photo.device)
        across, down = self.cells[0] + 12 + 28 * x, self.cells[1] - 8 - 40 * y
        blot = torch.hypot(across / (6 + 10 * width), down / (8 + 22 * height))
        thing = photo.roll(1, 0).flip(2).roll(-20, 3)
        thing = torch.where(plain < 0.3, thing.mean(1, keepdim=True) * 0.3 - 0.6, thing)
        return photo.lerp(thing, ramp(blot, 1.05, 0.95) * (chance < COVERED))

    def _squinting(self, photo: Tensor, yaw: Tensor) -> Tensor:
        """A profile's eye is a narrow wedge."""
        shift = self.eyelids * (ramp(yaw, 40, 70) * torch.rand_like(yaw))[:, 0]
        return _sampled(photo, self.cells[0].expand_as(shift), self.cells[1] + shift)

    def _edge_on(self, photo: Tensor, yaw: Tensor) -> Tensor:
        """A profile shows the middle of its face edge on: smeared, and in another light.

        Here and there, what lies behind it leaks in too.
        """
        share = ramp(yaw, 35, 70) * self.midline
        smeared = photo.lerp(F.avg_pool2d(photo, (1, 7), 1, (0, 3)), share * torch.rand_like(yaw))
        noise = torch.randn(len(photo), 2, 24, 8, device=photo.device)
        light, leak = F.interpolate(noise, size=SIDE, mode="bilinear").split(1, 1)
        lit = smeared + (smeared + 1) * light * 0.12 * share
        behind = photo[..., :1, :1].roll(1, 0)
        return lit.lerp(behind, ramp(leak, 0.3, 1) * self.silhouette * share)

    def _shaded(self, photo: Tensor, kept: Tensor, yaw: Tensor) -> Tensor:
        """A far cheek curves away, mostly into shadow, and the warp stretches that."""
        noise = torch.randn(len(photo), 1, 12, 12, device=photo.device)
        shade = (
            F.interpolate(noise, size=SIDE, mode="bilinear") * 0.15 + torch.rand_like(yaw) - 0.25
        )
        return photo - (photo + 1) * shade * self.rim(kept) * ramp(yaw, 12, 22)

    def _pulled(self, wide: Tensor, yaw: Tensor) -> Tensor:
        """The flow stretches a turned head's ear and hair outward, over what is background."""
        radius, cells = F.avg_pool2d(self.radius[None], 2), F.avg_pool2d(self.cells, 2)
        noise = torch.randn(len(wide), 3, 5, 5, device=wide.device)
        noise = F.interpolate(noise, size=HALF, mode="bicubic")
        turn = ramp(yaw, 15, 80)
        pull = turn * (noise[:, 2:] * 0.7 + torch.randn_like(yaw) + 0.8).sigmoid()
        outside = (radius - 0.95).clamp(min=0)
        x, y = (noise[:, :2] * turn * (1 + 5 * outside) - cells * pull * outside / radius).unbind(1)
        return _sampled(wide, x + cells[0], y + cells[1])


def _sampled(picture: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A canvas at these places, in pixels from the face's centre."""
    grid = torch.stack([x, y + OVAL_CENTRE[1] + canvas.TOP - SIDE / 2], -1) * 2 / SIDE
    return F.grid_sample(picture, grid, padding_mode="border", align_corners=False)


def _doubled(half: Tensor) -> Tensor:
    return F.interpolate(half, scale_factor=2, mode="bilinear")

"""The framings that `--template` names: where a face sits in its saved picture."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import geometry
from .geometry import ARCFACE, VIEW, VIEW_LANDMARKS, Template

HEAD = Template((256, 256), ((128.0, 126.0), (128.0, 174.0)))
# Lip readers scale a face until its eyes are 64 px above its mouth, and cut 96 px around that.
MOUTH = Template((96, 96), ((48.0, -16.0), (48.0, 48.0)))


class Framing(NamedTuple):
    side: int  # the usual one
    place: Callable[[np.ndarray], np.ndarray]  # from landmarks to the affines of that side

    def affines(self, landmarks: np.ndarray, side: int) -> np.ndarray:
        return self.place(landmarks) * [self.side / side, self.side / side, 1]

    def landmarks(self, side: int) -> np.ndarray:
        """Where a typical frontal face has them."""
        return geometry.apply(geometry.invert(self.affines(VIEW_LANDMARKS, side)), VIEW_LANDMARKS)

    def zoom(self, side: int) -> float:
        """Its pixels for each of a view's."""
        return float(1 / geometry.scale_of(self.affines(VIEW_LANDMARKS, side)))


def _arcface(landmarks: np.ndarray) -> np.ndarray:
    """InsightFace measures the fit's error in the crop, where a Template does in the photo."""
    return geometry.invert(geometry.similarity(landmarks, np.array(ARCFACE.points)))


def _ffhq(landmarks: np.ndarray) -> np.ndarray:
    """The rule in appendix C of Karras et al., "Progressive Growing of GANs"."""
    left, right, _, *corners = np.moveaxis(landmarks @ [1, 1j], -1, 0)
    eyes = (left + right) / 2
    across, down = right - left, sum(corners) / 2 - eyes
    side = np.maximum(4 * abs(across), 3.6 * abs(down))
    edge = side * np.exp(1j * np.angle(across - 1j * down))
    return geometry.from_turn(edge / 1024, eyes + 0.1 * down - edge * (0.5 + 0.5j))


FRAMINGS = {
    "view": Framing(128, VIEW.affines),
    "head": Framing(256, HEAD.affines),
    "arcface": Framing(112, _arcface),
    "ffhq": Framing(1024, _ffhq),
    "mouth": Framing(96, MOUTH.affines),
}

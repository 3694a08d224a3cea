"""Tone-maps HDR pictures, HLG and PQ, to ordinary ones. The formulas are ITU-R BT.2100's."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .. import _kernels

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
WHITE_NITS = 203  # BT.2408's reference white, which becomes an ordinary picture's white
KNEE = 0.8  # of that white: what is brighter is compressed, and the rest keeps its value
_BRIGHTEST = 1.5  # of that white: by here the curve has reached 255
_STEPS = 1 << 14  # in each of the kernel's tables
# From linear RGB to sRGB's primaries, by H.273's number. BT.2020 is the rule for HDR.
_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_DISPLAY_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_TO_SRGB = {1: np.eye(3).tolist(), 12: _DISPLAY_P3}


class _Curves(NamedTuple):
    """csrc/tone.h gives the formula."""

    linear: np.ndarray
    gain: np.ndarray
    matrix: np.ndarray
    coded: np.ndarray


def tone_mapped(pixels: np.ndarray, transfer: int, primaries: int, video: bool) -> np.ndarray:
    """uint16 (H, W, 3) RGB, as the bytes that an ordinary picture of the scene would have."""
    return _kernels.tone_map(pixels, *_curves(transfer, primaries, video))


@cache
def _curves(transfer: int, primaries: int, video: bool) -> _Curves:
    """FFmpeg's scaler can tone-map too, but takes seconds to build its table, for each thread."""
    steps = (np.arange(_STEPS) + 0.5) / _STEPS
    if transfer == PQ:
        power = steps ** (1 / 78.84375)
        linear = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
        nits = np.full(_STEPS, 10_000.0)
    else:  # on HLG's reference display
        bright = (np.exp((steps - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear, nits = np.where(steps <= 0.5, steps**2 / 3, bright), 1000 * steps**0.2
    light = steps * _BRIGHTEST
    compressed = KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE))
    light = np.where(light > KNEE, compressed, light)
    if video:  # ordinary video is made for BT.1886's display, and its values are read unchanged
        coded = light ** (1 / 2.4)
    else:
        coded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return _Curves(
        linear=linear.astype(np.float32),
        gain=(nits / WHITE_NITS * _STEPS / _BRIGHTEST).astype(np.float32),
        matrix=np.array(_TO_SRGB.get(primaries, _BT2020), np.float32),
        coded=(coded * 255).round().astype(np.uint8),
    )

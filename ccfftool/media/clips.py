"""A track's views as a steady MP4 clip."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from .views import TAG

MOST_SHIFT = 0.04  # of the side: more than this is movement, not jitter
CHANGE = 14  # grey levels: a pixel that changes by this much is not smoothed at all


def steadied(views: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cancel each view's shift from those before it, and smooth over time what stands still."""
    last = None
    for view in views:
        now: np.ndarray = view.astype(np.float32)
        side = len(view)
        if last is not None:
            face = np.s_[side // 4 : side * 3 // 4, side // 4 : side * 3 // 4, 1]
            window = cv2.createHanningWindow((side // 2, side // 2), cv2.CV_32F)
            shift = np.array(cv2.phaseCorrelate(last[face].copy(), now[face].copy(), window)[0])
            if abs(shift).max() < MOST_SHIFT * side:
                back = np.column_stack([np.eye(2), -0.8 * shift])
                now = cv2.warpAffine(
                    now, back, (side, side), None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE
                )
            change = cv2.blur(abs(now - last).mean(2), (5, 5))
            now += (last - now) * (0.7 * (1 - change / CHANGE).clip(0))[..., None]
        last = now
        yield now.round().clip(0, 255).astype(np.uint8)


def write(path: Path, times: list[float], views: Iterable[np.ndarray], side: int) -> None:
    """Each view is shown at its own time, counted from the first."""
    with path.open("wb") as file, av.open(file, "w", "mp4") as clip:
        clip.metadata["comment"] = f"Synthetic frontal views. {TAG}"
        gap = float(np.median(np.diff(times))) if len(times) > 1 else 0
        stream = clip.add_stream(
            "libx264",
            Fraction(1 / gap if gap > 0 else 25).limit_denominator(1001),
            {"crf": "18", "bf": "0"},
        )
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = side, side, "yuv420p"
        stream.time_base = codec.time_base = Fraction(1, 1000)
        shown = -1
        for time, view in zip(times, steadied(views), strict=True):
            frame = av.VideoFrame.from_ndarray(view, "rgb24")
            frame.pts = shown = max(shown + 1, round((time - times[0]) * 1000))
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))

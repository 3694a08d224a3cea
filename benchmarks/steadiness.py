"""How much a speaker's upper face zooms and shakes, in the views of some videos."""

from pathlib import Path

import cv2
import numpy as np
import typer

from ccfftool import Frontalizer, Settings
from ccfftool.ops import geometry

UPPER_FACE = np.s_[50:150, 60:196]  # of a 256 px view


def motion(views: list[np.ndarray]) -> np.ndarray:
    """(N, 2, 3): the similarity from the first view's upper face to each one's, by optical flow."""
    first, *_ = greys = [cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) for view in views]
    (mask := np.zeros_like(first))[UPPER_FACE] = 1
    corners = cv2.goodFeaturesToTrack(first, 150, 0.005, 5, mask=mask)
    moved = (cv2.calcOpticalFlowPyrLK(first, grey, corners, corners.copy())[0] for grey in greys)
    return np.array([cv2.estimateAffinePartial2D(corners, m, method=cv2.LMEDS)[0] for m in moved])


def main(videos: Path, generator: str = "builtin") -> None:
    frontalizer = Frontalizer(Settings(faces="largest", size=256, generator=generator))
    for path in sorted(videos.iterdir()):
        affines = motion([face.view for face in frontalizer.faces(path)])
        eyes = affines @ [128, 108, 1] / 2
        shake = np.linalg.norm(np.diff(eyes, axis=0), axis=1).mean()
        zoom = np.ptp(geometry.scale_of(affines))
        print(f"{path.name}: the scale spans {zoom:.2%}, and the eyes move {shake:.2f} px a frame")


if __name__ == "__main__":
    typer.run(main)

"""Views of another size than the generator's own, and masks of what was invented."""

import cv2
import numpy as np

from ..ops.geometry import VIEW
from ..ops.kernels import Warped
from .faces import FaceBatch
from .generate import GeneratorOutput


def resized(turned: GeneratorOutput, faces: FaceBatch, side: int) -> list[np.ndarray]:
    """A larger view takes the photo's own finer pixels through the generator's warp."""
    size, larger = (side, side), side > VIEW.size[0]
    if not (larger and {"source", "blend"} <= turned.outputs.keys()):
        how = cv2.INTER_CUBIC if larger else cv2.INTER_AREA
        return [cv2.resize(view, size, interpolation=how) for view in turned.views]
    source, blend = (turned.outputs[name].astype(np.float32) for name in ("source", "blend"))
    made = Warped(turned.views, source, blend, turned.mirror.tolist())
    views = faces.images.enlarge(
        faces.image_index, turned.affines, turned.template.size, made, side
    )
    return list(faces.images.stream.download(views)[0])


def masks(
    turned: GeneratorOutput, seen: GeneratorOutput, sizes: np.ndarray, side: int
) -> list[np.ndarray]:
    """255 where a view's pixel is invented, and 0 where it is the photo's own."""
    cells = seen.outputs["source"].shape[-2:]
    found = []
    for n, shown in enumerate(seen.shown(sizes).astype(np.float32)):
        own = _facing(cv2.resize(shown.reshape(cells), (side, side)), seen.mirror[n])
        if "blend" in turned.outputs:
            own = own * _facing(
                cv2.resize(turned.outputs["blend"][n, 0], (side, side)), turned.mirror[n]
            )
        found.append((255.5 - 255 * own.clip(0, 1)).astype(np.uint8))
    return found


def _facing(picture: np.ndarray, mirror: bool) -> np.ndarray:
    return picture[:, ::-1] if mirror else picture

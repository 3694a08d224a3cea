"""Views of another size than the generator's own, and masks of what was invented."""

import cv2
import numpy as np

from ..ops.geometry import VIEW
from .faces import FaceBatch
from .generate import GeneratorOutput


def resized(turned: GeneratorOutput, faces: FaceBatch, side: int) -> list[np.ndarray]:
    """The detail that was too fine for the generator follows its warp, and joins a larger view.

    `side` is a multiple of 4, so that the generator's crop scales to whole pixels too.
    """
    size = side, side
    if side <= VIEW.size[0]:
        return [cv2.resize(view, size, interpolation=cv2.INTER_AREA) for view in turned.views]
    views = [cv2.resize(view, size, interpolation=cv2.INTER_CUBIC) for view in turned.views]
    if not {"source", "blend"} <= turned.outputs.keys():
        return views
    factor = side / VIEW.size[0]
    large = turned.template.scaled(factor).size
    affines = turned.affines * [1 / factor, 1 / factor, 1]
    (crops,) = faces.images.stream.download(faces.images.align(faces.image_index, affines, large))
    for n, (crop, source, blend) in enumerate(
        zip(crops, turned.outputs["source"], turned.outputs["blend"], strict=True)
    ):
        crop = crop.astype(np.float32)
        coarse = cv2.resize(crop, turned.template.size, interpolation=cv2.INTER_AREA)
        fine = crop - cv2.resize(coarse, large, interpolation=cv2.INTER_CUBIC)
        # A resize holds the outer cells' values to the edge, which suits a flow but not a place.
        cells, pixels = (
            (np.arange(k, dtype="f") + 0.5) * side / k for k in (source.shape[-1], side)
        )
        x = cv2.resize(source[0] * factor - cells, size) + (pixels - 0.5)
        y = cv2.resize(source[1] * factor - cells[:, None], size) + (pixels - 0.5)[:, None]
        fine = cv2.remap(fine, x, y, cv2.INTER_CUBIC)
        own, other = (cv2.resize(weight, size)[..., None] for weight in blend)
        fine = _facing(own * fine + other * fine[:, ::-1], turned.mirror[n])
        views[n] = (views[n] + fine).round().clip(0, 255).astype(np.uint8)
    return views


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

"""The framing stage: each face's picture and mask, in the wanted template and size."""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from ..ops import geometry, kernels
from ..ops.framings import FRAMINGS, Framing
from ..ops.geometry import VIEW, VIEW_LANDMARKS
from . import surround, upscale
from .faces import FaceBatch
from .generate import GeneratorOutput

FRONTAL, TURNED = 4, 14  # degrees: up to the first, a view lines up with its photo
PITCH_WEIGHT = 0.6  # a nod moves a head's outline less than a turn does
WIDTHS_KNOWN = (25, 45)  # degrees of yaw: wholly up to the first, and not at all from the second
FEATHER = 1 / 12  # of a view's side: where it fades into what lies around it
BLURRED_SIDE = 12  # a picture is blurred by shrinking it to this


class Framed(NamedTuple):
    pictures: list[np.ndarray]  # uint8 (side, side, 3)
    masks: list[np.ndarray]  # uint8 (side, side), 255 where invented. Empty unless asked for


def cropped(faces: FaceBatch, framing: Framing, side: int, masks: bool = False) -> Framed:
    """The photos' own pixels, not turned."""
    return _cut(faces, framing.affines(faces.landmarks, side), framing, side, masks)


def frontalized(
    generated: GeneratorOutput,
    faces: FaceBatch,
    poses: np.ndarray,
    framing: Framing,
    side: int,
    visibility: GeneratorOutput | None = None,
) -> Framed:
    """The generator's views, and around them the photos. `visibility` asks for masks too."""
    full = round(VIEW.size[0] * framing.zoom(side))
    views = upscale.resized(generated, faces, full)
    sizes = faces.images.sizes[faces.image_index]
    masks = upscale.masks(generated, visibility, sizes, full) if visibility else []
    if framing == FRAMINGS["view"]:
        return Framed(views, masks)

    in_photo = VIEW.affines(faces.landmarks)
    turned = np.interp(abs(poses[:, :2] * (1, PITCH_WEIGHT)).max(1), (FRONTAL, TURNED), (0, 1))
    own = geometry.apply(geometry.invert(in_photo), faces.landmarks)
    in_view = framing.affines(own + turned[:, None, None] * (_unturned(own, poses) - own), side)
    affines = in_view * full / VIEW.size[0]
    warped = partial(surround.sampled, side=side, how=cv2.INTER_CUBIC)
    framed = Framed(
        [warped(view, affine) for view, affine in zip(views, affines, strict=True)],
        [warped(mask, affine) for mask, affine in zip(masks, affines, strict=False)],
    )
    if not (wider := np.flatnonzero(~_within(in_view, side, np.array(VIEW.size))).tolist()):
        return framed

    unturned = in_photo @ np.concatenate([in_view, np.tile([0, 0, 1], (len(in_view), 1, 1))], 1)
    if "canvas" in generated.outputs:
        margin = round(surround.MARGIN * framing.zoom(side))
        padded = unturned @ [[1, 0, -margin], [0, 1, -margin], [0, 0, 1]]
        pictures, masks = _cut(faces, padded, framing, side + 2 * margin, masks=True)
        for n in wider:
            photo = np.dstack([pictures[n], masks[n]])
            pictures[n], masks[n] = surround.completed(generated, n, in_view[n], side, photo)
    else:  # around a turned face the photo no longer lines up with the view, so it is blurred
        pictures, masks = _cut(faces, unturned, framing, side, bool(visibility))
        for n in wider:
            blurred = _blurred(pictures[n], side)
            pictures[n] = cv2.addWeighted(pictures[n], 1 - turned[n], blurred, turned[n], 0)
            if visibility:
                masks[n] = np.maximum(masks[n], np.uint8(255 * turned[n]))
    for n in wider:
        weight = _depth(in_view[n], side, VIEW.size, FEATHER * VIEW.size[0])
        framed.pictures[n] = cv2.blendLinear(framed.pictures[n], pictures[n], weight, 1 - weight)
        if visibility:
            framed.masks[n] = cv2.blendLinear(framed.masks[n], masks[n], weight, 1 - weight)
    return framed


def _unturned(landmarks: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """A typical face's landmarks in a view, with each face's own widths of eyes and mouth."""
    yaw = np.minimum(abs(poses[:, :1]), WIDTHS_KNOWN[1])
    own, typical = (
        (points - points[..., geometry.MIRRORED, :])[..., 0] / 2
        for points in (landmarks, VIEW_LANDMARKS)
    )
    wider = (own / np.cos(np.radians(yaw)) - typical) * np.interp(yaw, WIDTHS_KNOWN, (1, 0))
    return VIEW_LANDMARKS + wider[..., None] * (1, 0)


def _cut(faces: FaceBatch, affines: np.ndarray, framing: Framing, side: int, masks: bool) -> Framed:
    """Past a photo's edge lies a mat, or for `arcface` black, as in InsightFace."""
    images, index, _ = faces
    fill, sizes = 0 if framing == FRAMINGS["arcface"] else None, images.sizes[index]
    (crops,) = images.stream.download(images.align(index, affines, (side, side), fill=fill))
    framed = Framed(list(crops), list(np.zeros(crops.shape[:3], np.uint8)) if masks else [])
    for n in np.flatnonzero(~_within(affines, side, sizes)):
        shown = _depth(affines[n], side, sizes[n], float(geometry.scale_of(affines[n])))
        if fill is None:
            framed.pictures[n] = cv2.blendLinear(crops[n], _mat(crops[n], shown), shown, 1 - shown)
        if masks:
            framed.masks[n] = (255.5 - 255 * shown).astype(np.uint8)
    return framed


def _within(affines: np.ndarray, side: int, sizes: np.ndarray) -> np.ndarray:
    """Whether each crop lies wholly in its picture."""
    corners = geometry.apply(affines, np.array([[0, 0], [side, 0], [0, side], [side, side]]))
    return ((corners > -0.01) & (corners < sizes[..., None, :] + 0.01)).all((1, 2))


def _depth(affine: np.ndarray, side: int, size: kernels.Size, fade: float) -> np.ndarray:
    """(side, side) over a crop: 0 outside its picture, rising to 1 at `fade` pixels within it."""
    axis = np.arange(side, dtype=np.float32) + 0.5
    depths = []
    for (across, down, shift), length in zip(affine.tolist(), size, strict=True):
        half = float(length) / 2
        depths.append(half - abs(across * axis + (down * axis + (shift - half))[:, None]))
    return (np.minimum(*depths) / fade).clip(0, 1)


def _mat(crop: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """The photo, fading into its edge's median colour. `crop` repeats the edge outwards."""
    step = max(1, len(crop) // 64)
    matted, outside = crop[::step, ::step].copy(), shown[::step, ::step] < 1
    if outside.any():
        matted[outside] = np.median(matted[outside], 0)
    return _blurred(matted, len(crop))


def _blurred(picture: np.ndarray, side: int) -> np.ndarray:
    small = cv2.resize(picture, (BLURRED_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.blur(small, (3, 3)), (side, side), interpolation=cv2.INTER_CUBIC)

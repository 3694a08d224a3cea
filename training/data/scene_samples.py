"""The detector's training patches: faces in their own photos, and in made-up crowds.

The photos are mostly clear portraits, and the faces that get missed are covered, dark, blurred or
turned. So most of what is here makes a face harder, and does the same to things that are not faces.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from ccfftool.errors import CcffError
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections
from ccfftool.stages.detect import STRIDE, DenseDetector

from . import augment
from .augment import Rng, log_uniform, pick
from .batches import Samples
from .corpus import SCENES
from .dataset import SURE, Photo, TrainingSet

SMALLEST, LARGEST, REFINE_SIDE = 12, 84, DenseDetector.refine_side
WHOLE_HEADS = (
    "london-profile",
    "pointing-profile",
    "celeba",
    "celeba-people",
)  # their profiles show hair
ALIKE = ("street", "webfaces")  # many scenes of few kinds
NO_FACES = Detections.joined([])
Patch = tuple[np.ndarray, Detections]  # uint8 (side, side, 3), and its faces


class Spot(NamedTuple):
    photo: int
    affine: np.ndarray


class SceneSamples:
    def __init__(self, data: TrainingSet) -> None:
        self.scenes = [p for p in data.photos if p.collection in SCENES]
        if not self.scenes:
            raise CcffError("this recipe needs the built-in models' set: see docs/training.md")
        self.backdrops = [p for p in self.scenes if not len(p.faces)] or self.scenes
        faces = [one for photo in data.photos for one in _each_face(photo)]
        turns = geometry.nose_offset(Detections.joined(p.faces[0] for p in faces).landmarks)
        profiles = [p for p, turn in zip(faces, turns, strict=True) if abs(turn) > 0.33]
        wild = [p for p in faces if p.collection in ("aflw", *SCENES)]
        # Profiles and unposed faces are rare in the photos, and are the ones that get missed.
        self.portraits = faces + profiles * 2 + wild * 2
        self.heads = [p for p in profiles if p.collection in WHOLE_HEADS] or faces
        self.heads += [p for p in faces if p.collection == "london-profile"] * 2
        self.photos = self.scenes + faces
        self._turned = len(self.scenes) + np.flatnonzero(
            abs(turns) >= np.minimum(0.2, abs(turns).max())
        )

    def row(self, rng: Rng, side: int, spot: Spot | None = None) -> Samples:
        """A picture, its target, and its spot, whose number is -1 if it is not worth mining."""
        kind, close = 1 if spot else rng.random(), side == REFINE_SIDE
        trap = kind < (0.1 if close else 0.04)
        if trap:
            patch, faces = self._back_of_head(rng, side), NO_FACES
        elif kind < (0.64 if close else 0.22):
            patch, faces = self._portrait(rng, side)
        elif kind < (0.71 if close else 0.62):
            patch, faces = self._shown(self._scene_spot(rng, side), side)
            height = log_uniform(
                rng, SMALLEST + 2, min(LARGEST if rng.random() < 0.3 else 36, side)
            )
            for _ in range(int(np.clip((side / height) ** 2 / 3, 1, 9))):
                at, own = rng.integers(0, side, 2), height * np.exp(rng.normal(0, 0.25))
                faces = self._paste(rng, patch, faces, at, own)
        else:
            spot = spot or pick(rng, [self._scene_spot] * 3 + [self._near_spot, self._ear_spot])(
                rng, side
            )
            patch, faces = self._shown(spot, side)
            trap = self.photos[spot.photo].collection == "animals"
            if not len(faces) and rng.random() < 0.15:
                patch = self._hardened(rng, patch, np.full(2, side / 2), log_uniform(rng, 16, 60))
        patch = _photographed(rng, patch, faces.sizes.max(1).min(initial=48))
        faces.scores[[_is_blank(patch, face) for face in faces]] = 0
        return patch, encode(faces, side, trap), np.append(*(spot or (-1, np.zeros(6))))

    def _shown(self, spot: Spot, side: int) -> Patch:
        return _view(self.photos[spot.photo], spot.affine, side)

    def _scene_spot(self, rng: Rng, side: int) -> Spot:
        number = int(rng.integers(len(self.scenes)))
        while self.scenes[number].collection in ALIKE and rng.random() < 0.6:
            number = int(rng.integers(len(self.scenes)))
        size = np.array(self.scenes[number].pixels.shape[1::-1])
        if rng.random() < 0.25:  # the whole scene, as the top of the pyramid sees it
            point, scale = rng.uniform(0.35, 0.65, 2) * size, size.max() / log_uniform(rng, 32, 200)
        else:
            point, scale = rng.uniform(0.1, 0.9, 2) * size, log_uniform(rng, 0.6, 4)
        return _spot_at(rng, side, number, point, scale, _angle(rng))

    def _near_spot(self, rng: Rng, side: int) -> Spot:
        """So near to a head that only parts show. An ear is easily taken for a profile."""
        number = int(rng.integers(len(self.scenes), len(self.photos)))
        face = self.photos[number].faces[0]
        size = face.sizes.max()
        point = face.centres + rng.uniform((-0.9, -0.5), (0.9, 1.1)) * size
        return _spot_at(rng, side, number, point, size / log_uniform(rng, 60, 260), _angle(rng))

    def _ear_spot(self, rng: Rng, side: int) -> Spot:
        face = self.photos[number := int(rng.choice(self._turned))].faces[0]
        size, behind = face.sizes.max(), 1 if geometry.looks_left(face.landmarks) else -1
        offset = rng.uniform((0.45, 0), (0.7, 0.3)) * [behind, 1] * size
        point, scale = geometry.midpoints(face.landmarks)[0] + offset, size / rng.uniform(100, 200)
        return hard_spot(rng, side, number, point, scale, _angle(rng))

    def _portrait(self, rng: Rng, side: int) -> Patch:
        photo = pick(rng, self.portraits)
        at, height, angle = _framing(rng, side)
        affine = _face_affine(rng, photo, at, height, angle)
        # Past the photo lies grey, as in a refinement, or something with no edge to give it away.
        beyond = rng.random()
        patch, faces = _view(photo, affine, side, fill=128 if beyond < 0.3 else None)
        if beyond > 0.45:
            inside = augment.inside(photo.size, affine, (side, side))
            inside = cv2.blur(inside, (int(height * rng.uniform(0.1, 0.7)) + 1,) * 2)
            patch = augment.blend(
                patch, augment.backdrop(rng, self.backdrops, (side, side)), inside
            )
        patch = self._hardened(rng, patch, at, height)
        if rng.random() < 0.15:  # someone stands in front
            beside = at + height * rng.uniform((0.6, 0), (1.1, 0.9)) * [pick(rng, (-1, 1)), 1]
            faces = self._paste(rng, patch, faces, beside.astype(int), height * rng.uniform(1, 1.3))
        return patch, faces

    def _back_of_head(self, rng: Rng, side: int) -> np.ndarray:
        at, height, angle = _framing(rng, side)
        patch = augment.backdrop(rng, self.backdrops, (side, side))
        height *= rng.uniform(0.9, 1.5)
        reach = int(height * rng.uniform(0.8, 1.6))
        _stamp(patch, self._rear(rng, reach, height, angle), at.astype(int) - reach)
        return patch

    def _rear(self, rng: Rng, reach: int, height: float, angle: float) -> np.ndarray:
        """A head from behind: what lies behind a profile's cheek, joined to its mirror image."""
        photo = pick(rng, self.heads)
        landmarks, size = photo.faces[0].landmarks, photo.faces[0].sizes.max()
        eyes, left = geometry.midpoints(landmarks)[0], bool(geometry.looks_left(landmarks))
        seam = rng.uniform(0.55, 0.95) * height  # behind the eyes
        at = np.array([reach + seam, reach - rng.uniform(0, 0.55) * height])
        tilt = float(geometry.tilt(landmarks)) * 0.5
        affine = augment.placed(eyes, at, size / height, tilt, left)
        half = augment.cut(photo.pixels, affine, (reach, 2 * reach))
        # Sheared and shaded, so that symmetry does not give it away.
        middle, shear = np.full(2, reach), rng.normal(0, 0.1)
        turn = augment.placed(middle, middle + rng.normal(0, 0.12 * height, 2), 1, angle, False)
        turn[0, 1:] += shear, -shear * reach
        # Black hair hides every sign of what it is, and leaves the ears and the nape to mislead.
        curve = (np.linspace(0, 1, 256) ** rng.uniform(1, 2.2) * 255).astype(np.uint8)
        head = cv2.LUT(np.hstack([half, half[:, ::-1]]), curve)
        shade = np.linspace(rng.uniform(0.7, 1.1), rng.uniform(0.7, 1.1), 2 * reach)[:, None]
        return augment.cut((head * shade).clip(0, 255).astype(np.uint8), turn, (2 * reach,) * 2)

    def _hardened(self, rng: Rng, patch: np.ndarray, at: np.ndarray, height: float) -> np.ndarray:
        """The face at `at`, perhaps partly covered, in shadow or washed out."""
        kind = rng.random()
        if kind < 0.16:
            for _ in range(rng.integers(1, 3)):
                spot = at + rng.uniform((-0.45, -0.5), (0.45, 0.5)) * height
                size = height * rng.uniform(0.25, 0.55)
                patch = augment.occlude(rng, patch, spot, size, self.backdrops)
        elif kind < 0.28:  # a sign, a hat, a shoulder or the frame's edge
            angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.3)
            outward = np.array([np.cos(angle), np.sin(angle)])
            size = height * rng.uniform(0.7, 2)
            spot = at + outward * (size / 2 + height * rng.uniform(0.1, 0.35))
            patch = augment.occlude(rng, patch, spot, size, self.backdrops, most_stretch=1)
        if rng.random() < 0.2:
            shade = np.zeros(patch.shape[:2], np.float32)
            centre = (at + rng.normal(0, 0.3, 2) * height).astype(int).tolist()
            cv2.circle(shade, centre, int(height * rng.uniform(0.4, 0.9)), (1.0,), -1)
            gain = rng.uniform(0.25, 0.65)
            lift = rng.uniform(0, 25 if rng.random() < 0.8 else 230 * (1 - gain))
            faint = cv2.convertScaleAbs(patch, None, gain, lift)
            patch = augment.blend(faint, patch, cv2.blur(shade, (int(height / 5) + 1,) * 2))
        return patch

    def _paste(
        self, rng: Rng, patch: np.ndarray, faces: Detections, at: np.ndarray, height: float
    ) -> Detections:
        """Put a head in front of whatever is at `at`."""
        reach, kind = int(height * rng.uniform(0.62, 1.0)), rng.random()
        hidden = (np.linalg.norm(faces.landmarks - at, axis=2) < 0.9 * reach).sum(1)
        if (hidden > 2).any():
            return faces
        middle, added = np.full(2, reach), NO_FACES
        if kind < 0.1:  # so that a pasted edge does not give a face away
            piece = augment.backdrop(rng, self.backdrops, (2 * reach,) * 2)
        elif kind < 0.2:
            piece = self._rear(rng, reach, height, _angle(rng))
        else:
            photo = pick(rng, self.portraits)
            affine = _face_affine(rng, photo, middle, height, _angle(rng))
            piece, added = _view(photo, affine, 2 * reach, fill=None)
            added.scores[1:] = 0  # bystanders may be cut off
            added = added.scaled(1, at - reach)
        _stamp(patch, self._hardened(rng, piece, middle, height), at - reach)
        return Detections.joined([faces, added])


def _each_face(photo: Photo) -> list[Photo]:
    """A portrait for its main face, and a scene once for each of its faces, with that one first."""
    faces, count = photo.faces, len(photo.faces)
    sure = np.flatnonzero(faces.scores[: count if photo.collection in SCENES else 1] >= SURE)
    return [replace(photo, faces=faces[np.roll(range(count), -n)]) if n else photo for n in sure]


def _photographed(rng: Rng, patch: np.ndarray, smallest_face: float) -> np.ndarray:
    """As a poor camera might have taken it, but so that its smallest face is still a face."""
    if rng.random() < 0.08:
        patch = augment.smear(rng, patch, int(np.clip(smallest_face / 6, 2, 8)))
    if rng.random() < 0.5:
        patch = augment.degrade(rng, patch, float(np.clip(smallest_face / 16, 1.15, 3)))
    if rng.random() < 0.04:  # stage lights, posters and screens
        patch = cv2.transform(patch, np.diag(rng.uniform(0.3, 1.2, 3)))
    patch = augment.recolour(patch, augment.colours(rng, 1.25))
    return augment.darken(rng, patch, 0.08) if rng.random() < 0.05 else patch


def _is_blank(patch: np.ndarray, face: Detections) -> bool:
    """Whether nothing is left to see of a face. To ask for it would teach false alarms."""
    corners = face.centres + face.sizes * [[-0.3], [0.3]]
    (left, top), (right, bottom) = corners.clip(0).astype(int)
    middle = patch[top : bottom + 1, left : right + 1]
    return not middle.size or bool(cv2.meanStdDev(middle)[1].max() < 2.2)


def _framing(rng: Rng, side: int) -> tuple[np.ndarray, float, float]:
    """Where a lone head goes, its height and its roll."""
    if side == REFINE_SIDE and rng.random() < 0.9:  # as the refinement sees it
        angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.07 else rng.normal(0, 0.2)
        return rng.normal(side / 2, 6, 2), side / 2 * np.exp(rng.normal(0, 0.18)), angle
    height = log_uniform(rng, SMALLEST, min(LARGEST, 1.1 * side))
    return rng.uniform(0.2, 0.8, 2) * side, height, _angle(rng)


def _angle(rng: Rng) -> float:
    return rng.uniform(-np.pi, np.pi) if rng.random() < 0.18 else rng.normal(0, 0.2)


def _spot_at(
    rng: Rng, side: int, photo: int, point: np.ndarray, scale: float, angle: float
) -> Spot:
    at = rng.uniform(0.3, 0.7, 2) * side
    return Spot(photo, augment.placed(point, at, scale, angle, rng.random() < 0.5))


def hard_spot(
    rng: Rng, side: int, photo: int, point: np.ndarray, scale: float, angle: float
) -> Spot:
    """A false alarm again, framed as a face would be. `scale` and `angle` are its refinement's."""
    at, height, roll = _framing(rng, side)
    scale = max(
        scale * REFINE_SIDE / 2 / height, 0.25
    )  # any larger, it could be an unlabelled face
    return Spot(photo, augment.placed(point, at, scale, angle + roll, rng.random() < 0.5))


def _face_affine(rng: Rng, photo: Photo, at: np.ndarray, height: float, angle: float) -> np.ndarray:
    face = photo.faces[0]
    angle += float(geometry.tilt(face.landmarks))
    scale = face.sizes.max() / height
    return augment.placed(face.centres, at, scale, angle, rng.random() < 0.5)


def _view(photo: Photo, affine: np.ndarray, side: int, fill: float | None = 128) -> Patch:
    faces = photo.faces.transformed(geometry.invert(affine))
    if np.linalg.det(affine[:, :2]) < 0:
        faces.landmarks[:] = faces.landmarks[:, geometry.MIRRORED]
    return augment.cut(photo.pixels, affine, (side, side), fill), faces


@cache
def _disc(side: int) -> np.ndarray:
    axis = np.linspace(-1, 1, side)
    return np.clip((1 - np.hypot(axis[:, None], axis)) * 5, 0, 1)


def _stamp(patch: np.ndarray, piece: np.ndarray, corner: np.ndarray) -> None:
    """Blend a round part of `piece` into `patch`."""
    (x0, y0), (x1, y1) = np.maximum(corner, 0), np.minimum(corner + len(piece), len(patch))
    if x1 > x0 and y1 > y0:
        part = np.s_[y0 - corner[1] : y1 - corner[1], x0 - corner[0] : x1 - corner[0]]
        patch[y0:y1, x0:x1] = augment.blend(
            piece[part], patch[y0:y1, x0:x1], _disc(len(piece))[part]
        )


def encode(faces: Detections, side: int, trap: bool = False) -> np.ndarray:
    """The inverse of `kernels.decode_boxes`, as (rows, columns, 17).

    Channel 0 is 1 on a face, 0 off it and -1 where either answer will do. Channel 15 shares a
    weight of 1 among each face's cells. Channel 16 marks a trap: a patch that shows what YuNet
    takes for a face, such as the back of a head.
    """
    axis = (np.arange(side // STRIDE) + 0.5) * STRIDE
    cells = np.stack(np.meshgrid(axis, axis), -1)
    target = np.zeros((*cells.shape[:2], 17), np.float32)
    target[..., 16] = trap
    for face in faces:
        centre, size = face.centres, face.sizes
        unit, distance = size.max(), abs(cells - centre).max(-1)
        if unit > 1.5 * LARGEST:
            continue
        target[(distance < max(0.4 * unit, STRIDE)) & (target[..., 0] == 0), 0] = -1
        on = distance <= max(0.17 * unit, 0.6 * STRIDE)
        if face.scores >= SURE and SMALLEST <= unit <= LARGEST and on.any():
            target[on, 0], target[on, 15] = 1, 1 / on.sum()
            target[on, 1:3] = (centre - cells[on]) / unit
            target[on, 3:5] = np.log(size / (4 * STRIDE))
            target[on, 5:15] = (face.landmarks - cells[on, None]).reshape(-1, 10) / unit
    return target

"""The detector learns YuNet's faces, in their own photos and pasted over scenes."""

from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccfftool import detection, geometry
from ccfftool.detection import SCORE, STRIDE, DenseDetector, landmarks_of, sizes_of

from .. import augment, networks
from ..augment import Rng, log_uniform, pick
from ..corpus import SCENES
from ..dataset import SURE, Photo, TrainingSet
from ..trainer import Losses, Recipe, Settings

SMALLEST, LARGEST = 12, 84
PRIOR = -4.0  # the untrained logit: most cells hold no face
HARD_POOL = 4096
# Each patch size has its own batch statistics, and inference has only their mean. From this step
# on the network trains with that mean too.
FIXED_NORMS_FROM = 5500
Spot = tuple[int, np.ndarray]  # a photo's number, and the map of a patch from it


class DetectorRecipe(Recipe):
    steps, batch = 32_000, 48  # the batch counts patches of 96 px
    rates: ClassVar = {"network": 4e-3}
    outputs: ClassVar = ["grid"]
    card: ClassVar[dict[str, Any]] = {"role": "detector", "output": {"layout": "dense"}}
    hard: Tensor  # spots that fooled the network: photo, x, y, scale, angle
    mined: Tensor

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        self.network = network = networks.Detector()
        network.head.state_dict()["bias"][0] = PRIOR
        self.register_buffer("hard", torch.zeros(HARD_POOL, 5, dtype=torch.float64))
        self.register_buffer("mined", torch.tensor(0))
        self.scenes = [p for p in data.photos if p.collection in SCENES]
        faces = [p for p in data.photos if len(p.faces) and p.faces[0, 4] >= SURE]
        turned = [p for p in faces if p.collection.endswith(("profile", "aflw"))]
        # Turned faces are rare in the photos, and they are the ones that matter most here.
        self.portraits = faces + turned * 2
        self.photos = self.scenes + self.portraits

    def updates(self, rng: Rng, step: int) -> Iterator[tuple[str, Losses]]:
        self.network.train(step < FIXED_NORMS_FROM)
        side = pick(rng, (32, 64, 96, 96, 96, 128, 128, 160))
        count = max(2, self.batch * 96**2 // max(side, 56) ** 2)
        patches, faces, spots = zip(*(self._patch(rng, side) for _ in range(count)), strict=True)
        self.inputs = augment.to_batch(patches)
        target = torch.from_numpy(np.stack([encode(each, side) for each in faces]))
        grid = self.network(self.inputs).float().permute(0, 2, 3, 1)

        label, weight = target[..., 0], target[..., 15]
        logit, positive = grid[..., 0], (label == 1).float()
        miss = (logit.sigmoid() - positive).abs()
        focal = F.binary_cross_entropy_with_logits(logit, positive, reduction="none") * miss**2
        error = (grid[..., 1:] - target[..., 1:15]).abs() * weight[..., None]
        self._mine((miss * (label == 0)).detach(), spots)
        yield "network", {
            "score": (focal * (label >= 0) * (1 - positive + 4 * weight)).sum() / count,
            "box": error[..., :4].sum() / count,
            "landmarks": error[..., 4:].sum() * 2 / count,
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        return augment.to_sheet(self.inputs[:96], across=8)

    def _mine(self, alarms: Tensor, spots: tuple[Spot | None, ...]) -> None:
        for alarm, spot in zip(alarms, spots, strict=True):
            if spot and alarm.max() > 0.3:
                number, crop_map = spot
                row, column = divmod(int(alarm.argmax()), len(alarm))
                x, y = crop_map @ [(column + 0.5) * STRIDE, (row + 0.5) * STRIDE, 1]
                scale, angle = (
                    geometry.scale_of(crop_map),
                    np.arctan2(-crop_map[0, 1], crop_map[1, 1]),
                )
                self.hard[self.mined % HARD_POOL] = torch.tensor([number, x, y, scale, angle])
                self.mined += 1

    def _patch(self, rng: Rng, side: int) -> tuple[np.ndarray, np.ndarray, Spot | None]:
        """A picture, its faces, and where it came from if it is worth mining."""
        kind, spot = rng.random(), None
        if portrait := kind < (0.35 if side == DenseDetector.close_up else 0.22):
            patch, faces = self._portrait(rng, side)
        elif kind < 0.52:
            patch, faces = _view(*self._resolve(self._scene_spot(rng, side)), side)
            for _ in range(max(1, side**2 // 2500)):
                faces = self._paste(rng, patch, faces)
        else:
            spots = [self._scene_spot] * 2 + [self._near_spot]
            spots += [self._hard_spot] * 2 * bool(self.mined)
            spot = pick(rng, spots)(rng, side)
            patch, faces = _view(*self._resolve(spot), side)
        if rng.random() < 0.35:
            patch = augment.degrade(rng, patch, 2.6 if portrait or spot else 1.3)
        return augment.recolour(patch, augment.colours(rng, 1.4)), faces, spot

    def _resolve(self, spot: Spot) -> tuple[Photo, np.ndarray]:
        return self.photos[spot[0]], spot[1]

    def _scene_spot(self, rng: Rng, side: int) -> Spot:
        number = int(rng.integers(len(self.scenes)))
        while self.scenes[number].collection == "street" and rng.random() < 0.7:  # all much alike
            number = int(rng.integers(len(self.scenes)))
        size = np.array(self.scenes[number].pixels.shape[1::-1])
        if rng.random() < 0.4:  # the whole scene, as the top of the pyramid sees it
            point, scale = rng.uniform(0.35, 0.65, 2) * size, size.max() / log_uniform(rng, 24, 160)
        else:
            point, scale = rng.uniform(0.1, 0.9, 2) * size, log_uniform(rng, 0.4, 3.7)
        return _spot(rng, side, number, point, scale, _angle(rng))

    def _near_spot(self, rng: Rng, side: int) -> Spot:
        """So near to a head that only parts show. An ear is easily taken for a profile."""
        number = int(rng.integers(len(self.scenes), len(self.photos)))
        face = self.photos[number].faces[0]
        size = sizes_of(face).max()
        point = (face[:2] + face[2:4]) / 2 + rng.uniform((-0.7, -0.5), (0.7, 0.9)) * size
        return _spot(rng, side, number, point, size / log_uniform(rng, 70, 320), _angle(rng))

    def _hard_spot(self, rng: Rng, side: int) -> Spot:
        row = int(rng.integers(min(int(self.mined), HARD_POOL)))
        number, x, y, scale, angle = self.hard[row].tolist()
        scale *= log_uniform(rng, 0.6, 1.4)
        return _spot(rng, side, int(number), np.array([x, y]), scale, angle)

    def _portrait(self, rng: Rng, side: int) -> tuple[np.ndarray, np.ndarray]:
        photo = pick(rng, self.portraits)
        if side == DenseDetector.close_up and rng.random() < 0.9:  # as the close look sees it
            height, at = side / 2 * np.exp(rng.normal(0, 0.12)), rng.normal(side / 2, 4, 2)
            angle = rng.normal(0, 0.17)
        else:
            height, angle = log_uniform(rng, SMALLEST, min(LARGEST, 1.1 * side)), _angle(rng)
            at = rng.uniform(0.2, 0.8, 2) * side
        patch, faces = _view(photo, _face_map(rng, photo, at, height, angle), side)
        if rng.random() < 0.15:  # something in front of the face
            reach = int(min(height, side) * rng.uniform(0.15, 0.3)) + 2
            spot = at + height * 0.42 * np.array([np.cos(a := rng.uniform(0, 7)), np.sin(a)])
            _stamp(patch, self._clutter(rng, reach), spot.astype(int) - reach)
        return patch, faces

    def _clutter(self, rng: Rng, reach: int) -> np.ndarray:
        return augment.backdrop(rng, self.scenes, (2 * reach, 2 * reach))

    def _paste(self, rng: Rng, patch: np.ndarray, faces: np.ndarray) -> np.ndarray:
        height = log_uniform(rng, SMALLEST, min(LARGEST if rng.random() < 0.4 else 36, len(patch)))
        reach, at = int(height * rng.uniform(0.75, 1.3)), rng.integers(0, len(patch), 2)
        gaps = np.linalg.norm((faces[:, :2] + faces[:, 2:4]) / 2 - at, axis=1)
        if (gaps < 0.85 * reach + 0.3 * sizes_of(faces).max(1)).any():
            return faces
        if rng.random() < 0.15:  # so that a pasted edge does not give a face away
            _stamp(patch, self._clutter(rng, reach), at - reach)
            return faces
        photo = pick(rng, self.portraits)
        crop_map = _face_map(rng, photo, np.full(2, reach), height, _angle(rng))
        piece, added = _view(photo, crop_map, 2 * reach, fill=None)
        _stamp(patch, piece, at - reach)
        added[1:, 4] = 0  # bystanders may be cut off
        added[:, :4] += np.tile(at - reach, 2)
        added[:, 5:] += np.tile(at - reach, 5)
        return np.concatenate([faces, added])


def _angle(rng: Rng) -> float:
    return rng.uniform(-1.75, 1.75) if rng.random() < 0.15 else rng.normal(0, 0.2)


def _spot(rng: Rng, side: int, number: int, point: np.ndarray, scale: float, angle: float) -> Spot:
    at = rng.uniform(0.3, 0.7, 2) * side
    return number, augment.placed(point, at, scale, angle, rng.random() < 0.5)


def _face_map(rng: Rng, photo: Photo, at: np.ndarray, height: float, angle: float) -> np.ndarray:
    face = photo.faces[0]
    angle += float(geometry.tilt(landmarks_of(face)))
    scale = sizes_of(face).max() / height
    return augment.placed((face[:2] + face[2:4]) / 2, at, scale, angle, rng.random() < 0.5)


def _view(
    photo: Photo, crop_map: np.ndarray, side: int, fill: float | None = 128
) -> tuple[np.ndarray, np.ndarray]:
    faces = detection.moved(photo.faces, geometry.invert(crop_map))
    if np.linalg.det(crop_map[:, :2]) < 0:
        faces[:, 5:] = landmarks_of(faces)[:, geometry.MIRRORED].reshape(-1, 10)
    return augment.cut(photo.pixels, crop_map, (side, side), fill), faces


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


def encode(faces: np.ndarray, side: int) -> np.ndarray:
    """The inverse of `decode_dense`, as (rows, columns, 16).

    Channel 0 is 1 on a face, 0 off it and -1 where either answer will do. Channel 15 shares a
    weight of 1 among each face's cells.
    """
    axis = (np.arange(side // STRIDE) + 0.5) * STRIDE
    cells = np.stack(np.meshgrid(axis, axis), -1)
    target = np.zeros((*cells.shape[:2], 16), np.float32)
    for face in faces:
        centre, size = (face[:2] + face[2:4]) / 2, sizes_of(face)
        unit, distance = size.max(), abs(cells - centre).max(-1)
        if unit > 1.5 * LARGEST:
            continue
        target[(distance < max(0.4 * unit, STRIDE)) & (target[..., 0] == 0), 0] = -1
        on = distance <= max(0.17 * unit, 0.6 * STRIDE)
        if face[SCORE] >= SURE and SMALLEST <= unit <= LARGEST and on.any():
            target[on, 0], target[on, 15] = 1, 1 / on.sum()
            target[on, 1:3] = (centre - cells[on]) / unit
            target[on, 3:5] = np.log(size / (4 * STRIDE))
            target[on, 5:15] = (face[5:] - np.tile(cells[on], 5)) / unit
    return target

"""The detector learns YuNet's faces, in their own photos and pasted over scenes."""

from collections.abc import Iterator
from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccfftool import detection, geometry
from ccfftool.detection import SCORE, STRIDE, DenseDetector, centres_of, landmarks_of, sizes_of
from ccfftool.errors import CcffError

from .. import augment, batches, networks
from ..augment import Rng, log_uniform, pick
from ..batches import Batch, Samples, stacked
from ..corpus import SCENES
from ..dataset import SURE, Photo, TrainingSet
from ..recipe import Recipe, Settings, Update

SMALLEST, LARGEST = 12, 84
PRIOR = -4.0  # the untrained logit: most cells hold no face
HARD_POOL = 4096
# Each patch size has its own batch statistics, and inference has only their mean. From this step
# on the network trains with that mean too.
FIXED_NORMS_FROM = 5500
Spot = tuple[int, np.ndarray]  # a photo's number, and the map of a patch from it


class DetectorRecipe(Recipe):
    steps, batch = 32_000, 48  # the batch counts patches of 96 px
    outputs, replayable = ("grid",), False
    hard: Tensor  # spots that fooled the network: photo, x, y, scale, angle
    mined: Tensor

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        self.rates = {"network": 2e-3 if settings.init else 4e-3}
        self.card = {"role": "detector", "output": {"layout": "dense", "threshold": 0.8}}
        self.fixed_norms_from = 0 if settings.init else FIXED_NORMS_FROM
        self.network = network = networks.Detector()
        network.head.state_dict()["bias"][0] = PRIOR
        self.register_buffer("hard", torch.zeros(HARD_POOL, 5, dtype=torch.float64))
        self.register_buffer("mined", torch.tensor(0))
        self.scenes = [p for p in data.photos if p.collection in SCENES]
        if not self.scenes:
            raise CcffError("this recipe needs the built-in models' set: see docs/training.md")
        faces = [p for p in data.photos if len(p.faces) and p.faces[0, 4] >= SURE]
        turned = [p for p in faces if p.collection.endswith(("profile", "aflw"))]
        # Turned faces are rare in the photos, and they are the ones that matter most here.
        self.portraits = faces + turned * 2
        self.photos = self.scenes + self.portraits

    def samples(self, rng: Rng, rows: int) -> Samples:
        side = pick(rng, (32, 64, 96, 96, 96, 128, 128, 160))
        count = max(2, rows * 96**2 // max(side, 56) ** 2 * 5 // 6)
        return stacked(self._sample(rng, side) for _ in range(count))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        self.network.train(step < self.fixed_norms_from)
        hard = self._hard_samples(max(1, len(batch[0]) // 5), batch[0].shape[1])
        patches, target, spots = (
            torch.cat([new, torch.from_numpy(old).to(new.device)])
            for new, old in zip(batch, hard, strict=True)
        )
        self.inputs, count = batches.relit(batches.pictures(patches)), len(patches)
        grid = self.network(self.inputs).float().permute(0, 2, 3, 1)

        label, weight = target[..., 0], target[..., 15]
        logit, positive = grid[..., 0], (label == 1).float()
        miss = (logit.sigmoid() - positive).abs()
        focal = F.binary_cross_entropy_with_logits(logit, positive, reduction="none") * miss**2
        error = (grid[..., 1:] - target[..., 1:15]).abs() * weight[..., None]
        self._mine((miss * (label == 0)).detach().cpu().numpy(), spots.cpu().numpy())
        yield "network", {
            "score": (focal * (label >= 0) * (1 - positive + 4 * weight)).sum() / count,
            "box": error[..., :4].sum() / count,
            "landmarks": error[..., 4:].sum() * 2 / count,
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        return batches.sheet(self.inputs[:96], across=8)

    def _mine(self, alarms: np.ndarray, spots: np.ndarray) -> None:
        fooled = (alarms.max((1, 2)) > 0.3) & (spots[:, 0] >= 0)
        rows, columns = np.divmod(alarms.reshape(len(alarms), -1)[fooled].argmax(1), len(alarms[0]))
        maps = spots[fooled, 1:].reshape(-1, 2, 3).astype(float)
        points = geometry.apply(maps, (np.column_stack([columns, rows])[:, None] + 0.5) * STRIDE)
        angles = np.arctan2(-maps[:, 0, 1], maps[:, 1, 1])
        found = np.column_stack([spots[fooled, 0], points[:, 0], geometry.scale_of(maps), angles])
        self.hard[(int(self.mined) + np.arange(len(found))) % HARD_POOL] = self.hard.new_tensor(
            found
        )
        self.mined += len(found)

    def _hard_samples(self, count: int, side: int) -> Samples:
        """These depend on the training so far, so they cannot be made ahead."""
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        if not (held := min(int(self.mined), HARD_POOL)):
            return stacked(self._sample(rng, side) for _ in range(count))
        spots = [
            _spot(
                rng, side, int(number), np.array([x, y]), scale * log_uniform(rng, 0.6, 1.4), angle
            )
            for number, x, y, scale, angle in self.hard[rng.integers(held, size=count)].tolist()
        ]
        return stacked(self._sample(rng, side, spot) for spot in spots)

    def _sample(self, rng: Rng, side: int, spot: Spot | None = None) -> Samples:
        """A picture, its target, and its spot, whose number is -1 if it is not worth mining."""
        kind = 1 if spot else rng.random()
        if portrait := kind < (0.45 if side == DenseDetector.close_up else 0.24):
            patch, faces = self._portrait(rng, side)
        elif kind < 0.64:
            patch, faces = _view(*self._resolve(self._scene_spot(rng, side)), side)
            for _ in range(max(1, side**2 // 2500)):
                faces = self._paste(rng, patch, faces)
        else:
            spot = spot or pick(rng, [self._scene_spot] * 2 + [self._near_spot])(rng, side)
            patch, faces = _view(*self._resolve(spot), side)
        if rng.random() < 0.08:
            patch = augment.smear(rng, patch, 8 if portrait or spot else 3)
        if rng.random() < 0.45:
            patch = augment.degrade(rng, patch, 3 if portrait or spot else 1.3)
        patch = augment.recolour(patch, augment.colours(rng, 1.6))
        return patch, encode(faces, side), np.append(*(spot or (-1, np.zeros(6))))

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
        point = centres_of(face) + rng.uniform((-0.7, -0.5), (0.7, 0.9)) * size
        return _spot(rng, side, number, point, size / log_uniform(rng, 70, 320), _angle(rng))

    def _portrait(self, rng: Rng, side: int) -> tuple[np.ndarray, np.ndarray]:
        photo = pick(rng, self.portraits)
        if side == DenseDetector.close_up and rng.random() < 0.9:  # as the close look sees it
            height, at = side / 2 * np.exp(rng.normal(0, 0.18)), rng.normal(side / 2, 7, 2)
            angle = rng.normal(0, 0.2)
        else:
            height, angle = log_uniform(rng, SMALLEST, min(LARGEST, 1.1 * side)), _angle(rng)
            at = rng.uniform(0.2, 0.8, 2) * side
        crop_map = _face_map(rng, photo, at, height, angle)
        # Past the photo lies grey, as in a close look, or something with no edge to give it away.
        beyond = rng.random()
        patch, faces = _view(photo, crop_map, side, fill=128 if beyond < 0.25 else None)
        if beyond > 0.45:
            inside = augment.inside(photo.size, crop_map, (side, side))
            inside = cv2.blur(inside, (int(height * rng.uniform(0.1, 0.7)) + 1,) * 2)
            patch = augment.blend(patch, augment.backdrop(rng, self.scenes, (side, side)), inside)
        return self._hardened(rng, patch, at, height), faces

    def _hardened(self, rng: Rng, patch: np.ndarray, at: np.ndarray, height: float) -> np.ndarray:
        """The face at `at`, perhaps partly covered, or in shadow."""
        while rng.random() < 0.3:
            spot = at + rng.uniform((-0.45, -0.5), (0.45, 0.5)) * height
            patch = augment.occlude(rng, patch, spot, height * rng.uniform(0.25, 0.6), self.scenes)
        if rng.random() < 0.25:
            shade = np.zeros(patch.shape[:2], np.float32)
            centre = (at + rng.normal(0, 0.3, 2) * height).astype(int).tolist()
            cv2.circle(shade, centre, int(height * rng.uniform(0.4, 0.9)), (1.0,), -1)
            dark = cv2.convertScaleAbs(patch, None, rng.uniform(0.2, 0.6), rng.uniform(0, 25))
            patch = augment.blend(dark, patch, cv2.blur(shade, (int(height / 5) + 1,) * 2))
        return patch

    def _clutter(self, rng: Rng, reach: int) -> np.ndarray:
        return augment.backdrop(rng, self.scenes, (2 * reach, 2 * reach))

    def _paste(self, rng: Rng, patch: np.ndarray, faces: np.ndarray) -> np.ndarray:
        height = log_uniform(rng, SMALLEST, min(LARGEST if rng.random() < 0.4 else 36, len(patch)))
        reach, at = int(height * rng.uniform(0.65, 1.1)), rng.integers(0, len(patch), 2)
        gaps = np.linalg.norm(centres_of(faces) - at, axis=1)
        if (gaps < 0.85 * reach + 0.3 * sizes_of(faces).max(1)).any():
            return faces
        if rng.random() < 0.15:  # so that a pasted edge does not give a face away
            _stamp(patch, self._clutter(rng, reach), at - reach)
            return faces
        photo = pick(rng, self.portraits)
        crop_map = _face_map(rng, photo, np.full(2, reach), height, _angle(rng))
        piece, added = _view(photo, crop_map, 2 * reach, fill=None)
        _stamp(patch, self._hardened(rng, piece, np.full(2, reach), height), at - reach)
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
    return augment.placed(centres_of(face), at, scale, angle, rng.random() < 0.5)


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
    """The inverse of `kernels.gather`, as (rows, columns, 16).

    Channel 0 is 1 on a face, 0 off it and -1 where either answer will do. Channel 15 shares a
    weight of 1 among each face's cells.
    """
    axis = (np.arange(side // STRIDE) + 0.5) * STRIDE
    cells = np.stack(np.meshgrid(axis, axis), -1)
    target = np.zeros((*cells.shape[:2], 16), np.float32)
    for face in faces:
        centre, size = centres_of(face), sizes_of(face)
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

"""Turned and frontal faces from a training set, paired and unpaired, for the papers' methods."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ccfftool.errors import CcffError
from ccfftool.face3d.head import VERTICES, Mesh
from ccfftool.face3d.render import Subject
from ccfftool.ops import geometry
from ccfftool.ops.geometry import Template

from . import augment
from .augment import Rng, pick
from .dataset import Photo, TrainingSet

BIN_DEGREES = 15
FRONTAL_YAW, FRONTAL_PITCH = 12, 20  # the most, for a photo to serve as a frontal face
REAL_SHARE = 0.5  # of pairs, once there are this many real ones:
ENOUGH_REAL = 20_000


class Shot(NamedTuple):
    crop: np.ndarray
    mesh: Mesh  # in the crop
    photo: Photo


def yaw_bin(yaw: float) -> int:
    """From -6 to 6."""
    return int(np.clip(round(yaw / BIN_DEGREES), -6, 6))


def mesh_of(photo: Photo) -> Mesh:
    assert photo.mesh
    return photo.mesh


def is_frontal(photo: Photo) -> bool:
    yaw, pitch, _ = abs(mesh_of(photo).pose)
    return bool(yaw < FRONTAL_YAW and pitch < FRONTAL_PITCH)


def real_pairs(photos: list[Photo]) -> list[tuple[Photo, Photo]]:
    """Each turned photo, with the frontal of its sitting that is most like it in expression."""
    fronts = defaultdict(list)
    for photo in photos:
        if photo.sitting and is_frontal(photo):
            fronts[photo.sitting].append(photo)
    shapes = {
        key: np.array([mesh_of(p).shape for p in group[:64]]) for key, group in fronts.items()
    }
    return [
        (p, fronts[p.sitting][abs(shapes[p.sitting] - mesh_of(p).shape).sum((1, 2)).argmin()])
        for p in photos
        if p.sitting in shapes and not is_frontal(p)
    ]


class FacePairs:
    """Draws crops of one template. Half are mirrored, so that each side is as common."""

    def __init__(self, data: TrainingSet, template: Template) -> None:
        self.head, self.template = data.head, template
        self.photos = [photo for photo in data.photos if photo.mesh]
        self.frontals = [photo for photo in self.photos if is_frontal(photo)]
        if not self.frontals:
            raise CcffError(f"training needs some faces within {FRONTAL_YAW} degrees of frontal")
        self.real = real_pairs(self.photos)
        # A few real pairs would be learned by heart if they made up half of every batch.
        self._real_share = REAL_SHARE * min(1, (len(self.real) / ENOUGH_REAL) ** 0.5)
        bins = defaultdict(list)
        for photo in self.photos:
            if not is_frontal(photo):
                bins[abs(yaw_bin(mesh_of(photo).pose[0]))].append(photo)
        self._bins = [bins[key] for key in sorted(bins)]
        self.people = {
            name: n for n, name in enumerate(sorted({p.person for p in self.photos} - {""}))
        }

    def pair(self, rng: Rng, real: bool | None = None) -> tuple[Shot, Shot]:
        """A turned face and its frontal, real or profiled."""
        mirror = rng.random() < 0.5
        if rng.random() < self._real_share if real is None else real:
            turned, front = pick(rng, self.real)
            return self.shot(turned, mirror), self.shot(front, mirror)
        front = pick(rng, self.frontals)
        yaw = rng.uniform(BIN_DEGREES, 90) * pick(rng, (-1, 1))
        return self.profiled(front, mirror, np.array([yaw, rng.normal(0, 7), 0])), self.shot(
            front, mirror
        )

    def turned(self, rng: Rng) -> Shot:
        """A real turned face, with each bin as likely. A set with none gives profiled ones."""
        if not self._bins:
            return self.pair(rng)[0]
        return self.shot(pick(rng, pick(rng, self._bins)), rng.random() < 0.5)

    def frontal(self, rng: Rng) -> Shot:
        return self.shot(pick(rng, self.frontals), rng.random() < 0.5)

    def shot(self, photo: Photo, mirror: bool) -> Shot:
        """The photo, aligned as inference aligns it."""
        affine = self.template.affines(photo.faces[0].landmarks)
        mesh = mesh_of(photo.moved(geometry.invert(affine), b""))
        shot = Shot(augment.cut(photo.pixels, affine, self.template.size), mesh, photo)
        return self._flipped(shot) if mirror else shot

    def profiled(self, photo: Photo, mirror: bool, pose: np.ndarray) -> Shot:
        left = bool(pose[0] < 0)  # the renderer turns heads to the right
        subject = Subject.of(self.head, photo.pixels, mesh_of(photo), mirror != left)
        pose = pose * [-1, 1, -1] if left else pose
        vertices = subject.framed(pose, self.template)
        mesh = Mesh(subject.shape, pose, vertices[:VERTICES, :2])
        shot = Shot(subject.render(vertices, self.template.size)[0], mesh, photo)
        return self._flipped(shot) if left else shot

    def _flipped(self, shot: Shot) -> Shot:
        return Shot(
            shot.crop[:, ::-1], self.head.flipped(shot.mesh, self.template.size[0]), shot.photo
        )

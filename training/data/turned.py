"""Training crops of turned faces, real and profiled, cut as inference cuts them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ccfftool.errors import CcffError
from ccfftool.face3d import render
from ccfftool.face3d.head import PIVOT, VERTICES
from ccfftool.face3d.render import Subject
from ccfftool.ops import geometry
from ccfftool.ops.geometry import VIEW

from ..networks.canvas import CANVAS, LEFT, SIDE, TOP
from ..networks.flow import FLOW_SIDE
from . import augment
from .augment import Rng
from .corpus import SCENES
from .dataset import Photo, TrainingSet

# In degrees of yaw. Past the first, the teacher's mesh slides off a face. It also gives many full
# profiles only 35 to 55, and from these sets a flow would learn to do the same.
MOST_MESH_YAW, NEARLY_FRONTAL = 48, 16
MANY_PROFILES = ("celeba256", "fairface")
KEEPS_FRAMING = (30, 55)  # degrees of yaw: wholly up to the first, and not at all from the second


class TurnedCrop(NamedTuple):
    crop: np.ndarray
    inside: np.ndarray  # a mask of the part that its photo covers
    subject: Subject
    vertices: np.ndarray  # the head's mesh in the crop
    pose: np.ndarray  # relative to the crop


class TurnedFaces:
    def __init__(self, data: TrainingSet) -> None:
        self.head = data.head
        self.scenes = [p for p in data.photos if p.collection in SCENES and not len(p.faces)]
        bands = defaultdict(list)
        self.profiles = []
        for photo in data.photos:
            if photo.mesh is None:
                continue
            yaw = abs(photo.mesh.pose[0])
            if photo.collection == "cfp-profile":
                self.profiles.append(photo)
                continue
            if yaw < (NEARLY_FRONTAL if photo.collection in MANY_PROFILES else MOST_MESH_YAW):
                bands[min(yaw // 8, 4)].append(photo)
        if not (bands and self.profiles and self.scenes):
            raise CcffError("this recipe needs the built-in models' set: see docs/training.md")
        # Equal shares for each band of yaw, since most photos are nearly frontal.
        self.bands = [bands[key] for key in sorted(bands)]

    def subject(self, photo: Photo, mirror: bool) -> Subject:
        assert photo.mesh
        return Subject.of(self.head, photo.pixels, photo.mesh, mirror)

    def real(self, rng: Rng, photo: Photo, new_backdrop: bool) -> TurnedCrop:
        assert photo.mesh
        # Inference judges the direction from the nose, and errs on nearly frontal faces.
        mirror = bool(photo.mesh.pose[0] + rng.normal(0, 4) < 0)
        subject, landmarks = self.subject(photo, mirror), photo.faces[0].landmarks
        if mirror:
            landmarks = landmarks[geometry.MIRRORED] * [-1, 1] + [subject.image.shape[1], 0]
        affine = jittered(rng, CANVAS.affines(landmarks))
        crop = augment.cut(subject.image, affine, CANVAS.size)
        inside = augment.inside(photo.size, affine, CANVAS.size)
        if new_backdrop:
            # CFP is cropped tight, and a near edge must not come to mean "profile".
            crop, inside = augment.blend(crop, self._backdrop(rng), inside), np.ones_like(inside)
        return _framed(crop, inside, subject, subject.vertices, subject.pose, affine)

    def profiled(self, rng: Rng, photo: Photo, new_backdrop: bool) -> TurnedCrop:
        """The photo's head, turned further."""
        assert photo.mesh
        subject = self.subject(photo, bool(photo.mesh.pose[0] + rng.normal(0, 3) < 0))
        yaw, pitch, _ = subject.pose
        if yaw < 50:
            pose = np.array([yaw + rng.random() ** 0.8 * (92 - yaw), rng.normal(0, 11), 0])
        else:  # a profile has little more to show
            pose = np.array([yaw + rng.uniform(-6, 10), pitch + rng.normal(0, 8), 0])
        vertices, affine = subject.aligned(pose, CANVAS)
        affine = jittered(rng, affine, pose[0] / 45)
        placed = render.into_crop(vertices, affine)
        crop, covered = subject.render(placed, CANVAS.size)
        inside = covered.astype(np.float32)
        if new_backdrop:
            solid = render.silhouette(self.head, placed, CANVAS.size)
            crop = augment.blend(crop, self._backdrop(rng), solid**4 * inside)
            inside[:] = 1
        return _framed(crop, inside, subject, vertices, pose, affine)

    def _backdrop(self, rng: Rng) -> np.ndarray:
        return augment.backdrop(rng, self.scenes, CANVAS.size)


def frontal_mesh(sample: TurnedCrop) -> np.ndarray:
    """The head's mesh in the true view, at the height and the scale that it has in the crop.

    Video crops are steadied. A flow that put each mouth in its usual place would zoom the head as
    the mouth opens. A profile's landmarks are too rough to keep, so its flow corrects them.
    """
    subject, vertices, pose = sample.subject, sample.vertices, sample.pose
    eyes, mouth = geometry.midpoints(render.landmarks(vertices))
    kept = np.interp(abs(pose[0]), KEEPS_FRAMING, (1, 0))
    zoom = np.linalg.norm(mouth - eyes) / (VIEW.points[1][1] - PIVOT[1]) - 1
    mesh = subject.turned(np.zeros(3))
    return mesh + kept * ((mesh - PIVOT) * zoom + [0, eyes[1] - TOP - PIVOT[1], 0])


def true_flow(sample: TurnedCrop) -> np.ndarray:
    """(4, 32, 32) over the frontal view.

    The channels are the flow in x and y, how well the crop shows that part, and a face mask.
    """
    subject, vertices = sample.subject, sample.vertices
    cell = VIEW.size[0] / FLOW_SIDE
    on_face = np.arange(len(vertices)) < VERTICES
    front = np.column_stack([frontal_mesh(sample) / cell, vertices, on_face])
    x, y, z, face = np.nan_to_num(
        subject.head.draw(front, (FLOW_SIDE,) * 2)[..., 3:].transpose(2, 0, 1)
    )

    width, height = (side // 2 for side in CANVAS.size)
    nearest = subject.head.draw(vertices * [0.5, 0.5, 1], (width, height))[..., 2]
    cover = nearest[(y / 2).astype(int).clip(0, height - 1), (x / 2).astype(int).clip(0, width - 1)]
    unhidden = np.clip(2 - np.nan_to_num(cover - z) / 5, 0, 1)
    # A surface seen edge on, or from behind, has few pixels to give.
    facing = np.clip((np.gradient(x, cell, axis=1) - 0.15) / 0.45, 0, 1)
    centres = (np.arange(FLOW_SIDE) + 0.5) * cell
    flow = [x - centres - LEFT, y - centres[:, None] - TOP]
    return np.stack([*flow, unhidden * facing, face]).astype(np.float32)


def jittered(rng: Rng, affine: np.ndarray, extra: float = 0) -> np.ndarray:
    """The map as a detector's landmarks would give it."""
    points = np.array(CANVAS.points)
    noise = (rng.normal(0, 0.8, (2, 2)) + rng.normal(0, 0.9, 2)) * [1.2 + extra / 2, 1]
    return affine @ np.vstack([geometry.similarity(points, points + noise), [0, 0, 1]])


def tight(rng: Rng) -> np.ndarray:
    """A mask of the part of a crop that a photo would cover, if it ended close to the face."""
    left, top, right, bottom = rng.integers((0, 20, 10, 10), (48, 68, 64, 40))
    return np.pad(
        np.ones((SIDE - top - bottom, SIDE - left - right), np.float32),
        ((top, bottom), (left, right)),
    )


def is_frontal(photo: Photo) -> bool:
    """Whether it can stand for a view."""
    if not photo.mesh or photo.collection == "cfp-profile":
        return False
    yaw, pitch, _ = abs(photo.mesh.pose)
    return bool(yaw < 12 and pitch < 14 and photo.faces[0].sizes.max() > 84)


def _framed(
    crop: np.ndarray,
    inside: np.ndarray,
    subject: Subject,
    vertices: np.ndarray,
    pose: np.ndarray,
    affine: np.ndarray,
) -> TurnedCrop:
    tilt = np.degrees(geometry.roll_of(affine))
    return TurnedCrop(
        crop, inside, subject, render.into_crop(vertices, affine), pose - [0, 0, tilt]
    )

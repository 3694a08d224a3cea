"""Makes the built-in models' training set: the public photos, labelled by teacher models."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import typer

from ccfftool.backends.cpu import CpuBackend
from ccfftool.face3d.head import Head, in_view, landmarks_on, rotation
from ccfftool.models.cards import Convention, Model
from ccfftool.ops.kernels import RAW, ImageBatch
from ccfftool.stages.detect import YuNetDetector

from .data import corpus, meshes
from .data.augment import cut
from .data.dataset import SURE, Photo, TrainingSet, head_from, jpeg_of
from .networks.embedder import TEACHER_CROP

LONGEST_SIDE = defaultdict(lambda: 700, synthetic=320, webfaces=500)
SAME_PERSON = 0.45  # the identity teacher's cosine


class Labelled(NamedTuple):
    photo: Photo
    points: np.ndarray | None  # (468, 3), where the dense teacher is sound
    fiducials: np.ndarray | None  # CFP's own (30, 2)
    identity_crop: np.ndarray | None  # the identity teacher's input, if the face has no name


def label(photos: Path, teachers: Path, out: Path, workers: int = 2) -> None:
    """Label the training split under PHOTOS with the models in TEACHERS, and write it to OUT."""
    cv2.setNumThreads(1)
    head = meshes.read_head(teachers / "canonical_face_model.obj")
    backend = CpuBackend(exact=True)
    dense = meshes.DenseLandmarks(teachers / "face_landmark.tflite", backend, head)
    detector = YuNetDetector(
        Model("detector", teachers / "yunet_n_dynamic.onnx", Convention(RAW)), backend
    )
    detector.accept_from = detector.propose_from
    recogniser = backend.compile(teachers / "reid-retail-0095.onnx")

    def read(entry: corpus.Entry) -> Labelled:
        return _read(entry, detector, dense)

    def identities(rows: list[Labelled]) -> np.ndarray:
        crops = np.array([row.identity_crop for row in rows]).transpose(0, 3, 1, 2)
        (vectors,) = recogniser(np.ascontiguousarray(crops, np.float32)).values()
        vectors = vectors.reshape(len(rows), -1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def read_validation(paths: list[Path]) -> np.ndarray:
        rows = [read(corpus.Entry(path, corpus.UNNAMED[0])) for path in paths]
        return identities([row for row in rows if row.identity_crop is not None])

    def read_training(entries: list[corpus.Entry]) -> list[Labelled]:
        rows = [read(entry) for entry in entries]
        kept = [row for row in rows if row.identity_crop is None]
        if unnamed := [row for row in rows if row.identity_crop is not None]:
            strangers = (identities(unnamed) @ held_out.T).max(1) < SAME_PERSON
            kept += [row._replace(identity_crop=None) for row in compress(unnamed, strangers)]
        return kept

    with ThreadPoolExecutor(workers) as pool:
        portraits = _chunks(corpus.validation_portraits(photos))
        held_out = np.concatenate(list(pool.map(read_validation, portraits)))
        chunks = pool.map(read_training, _chunks(list(corpus.training_photos(photos))))
        rows = [row for chunk in chunks for row in chunk]

    # London's front views define what "frontal" is.
    fronts = [s for p, s, *_ in rows if p.collection == "london-front" and s is not None]
    level = [meshes.unturn(head, seen) for seen in fronts]
    pitch = np.mean([mesh.pose for mesh in level], 0) * [0, 1, 0]
    mean = np.mean([mesh.shape for mesh in level], 0) @ rotation(pitch).T
    head = head_from(in_view(mean), head.outline, head.twin)
    for photo, seen, *_ in rows:
        if seen is not None:
            photo.mesh = meshes.unturn(head, seen)
    meshes.remove_pose_bias([row.photo.mesh for row in rows if row.photo.mesh])
    _fit_profiles(head, [(row.photo, row.fiducials) for row in rows if row.fiducials is not None])
    TrainingSet([row.photo for row in rows], head).save(out)


def _chunks[T](items: list[T]) -> list[list[T]]:
    return [items[start : start + 64] for start in range(0, len(items), 64)]


def _read(entry: corpus.Entry, detector: YuNetDetector, dense: meshes.DenseLandmarks) -> Labelled:
    image = cv2.imread(str(entry.path), cv2.IMREAD_COLOR_RGB)
    assert image is not None, entry.path
    scale = min(1, LONGEST_SIDE[entry.collection] / max(image.shape))
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    scene = entry.collection in corpus.SCENES
    height = 24 if scene else max(image.shape) / (3 if entry.collection == "fairface" else 7)
    _, faces = detector(ImageBatch([image]), np.array([height]))
    if entry.collection == "animals":  # YuNet takes many of their faces for people's
        faces = faces[faces.scores >= 0.89]
    seen = crop = None
    if not scene and len(faces):
        middle = faces.centres - np.divide(image.shape[1::-1], 2)
        faces = faces[np.argsort(np.linalg.norm(middle, axis=1) - faces.sizes.max(1))]
        if not entry.collection.endswith("profile"):
            seen = dense(image, faces[0])
        if seen is not None:
            faces.landmarks[0] = landmarks_on(seen[:, :2])
        if seen is not None or entry.person or entry.collection == "fairface":
            faces.scores[0] = max(faces.scores[0], SURE)
    if len(faces) and entry.collection in corpus.UNNAMED:
        crop = cut(image, TEACHER_CROP.affines(faces[0].landmarks), TEACHER_CROP.size)
    fiducials = np.loadtxt(entry.fiducials, delimiter=",") * scale if entry.fiducials else None
    photo = Photo(entry.collection, entry.person, entry.sitting, jpeg_of(image), faces)
    return Labelled(photo, seen, fiducials, crop)


def _fit_profiles(head: Head, cfp: list[tuple[Photo, np.ndarray]]) -> None:
    vertices = meshes.match_fiducials(head, [(p.mesh, points) for p, points in cfp if p.mesh])
    shapes = defaultdict(list)
    for photo, _ in cfp:
        if photo.mesh:
            shapes[photo.person].append(photo.mesh.shape)
    for photo, points in cfp:
        if photo.collection == "cfp-profile" and len(photo.faces):
            shape = np.mean(shapes[photo.person] or [head.mean], 0)
            photo.mesh = meshes.fit_profile(head, shape, vertices, points)


if __name__ == "__main__":
    typer.run(label)

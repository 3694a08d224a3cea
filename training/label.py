"""Makes the built-in models' training set: the public photos, labelled by teacher models."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import typer

from ccfftool.backends.cpu import CpuBackend
from ccfftool.detection import POINTS, YuNetDetector, centres_of, sizes_of
from ccfftool.head import Head, in_view, landmarks_on, rotation
from ccfftool.kernels import RAW, Album
from ccfftool.models import Convention, Model

from . import corpus, meshes
from .dataset import SURE, Photo, TrainingSet, head_from, jpeg_of

LONGEST_SIDE = 700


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

    def read(entry: corpus.Entry) -> tuple[Photo, np.ndarray | None, np.ndarray | None]:
        image = cv2.imread(str(entry.path), cv2.IMREAD_COLOR_RGB)
        assert image is not None, entry.path
        scale = min(1, LONGEST_SIDE / max(image.shape))
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        scene = entry.collection in corpus.SCENES
        _, faces = detector(Album([image]), np.array([24 if scene else max(image.shape) / 7]))
        if entry.collection == "animals":  # YuNet takes many of their faces for people's
            faces = faces[faces[:, 4] >= 0.89]
        seen = None
        if not scene and len(faces):
            middle = centres_of(faces) - np.divide(image.shape[1::-1], 2)
            faces = faces[np.argsort(np.linalg.norm(middle, axis=1) - sizes_of(faces).max(1))]
            if not entry.collection.endswith("profile"):
                seen = dense(image, faces[0])
            if seen is not None:
                faces[0][POINTS] = landmarks_on(seen[:, :2]).ravel()
            if seen is not None or entry.person:
                faces[0, 4] = max(faces[0, 4], SURE)
        jpeg = jpeg_of(image)
        fiducials = np.loadtxt(entry.fiducials, delimiter=",") * scale if entry.fiducials else None
        return Photo(entry.collection, entry.person, entry.sitting, jpeg, faces), seen, fiducials

    with ThreadPoolExecutor(workers) as pool:
        rows = list(pool.map(read, corpus.training_photos(photos)))

    # London's front views define what "frontal" is.
    fronts = [s for p, s, _ in rows if p.collection == "london-front" and s is not None]
    level = [meshes.unturn(head, seen) for seen in fronts]
    pitch = np.mean([mesh.pose for mesh in level], 0) * [0, 1, 0]
    mean = np.mean([mesh.shape for mesh in level], 0) @ rotation(pitch).T
    head = head_from(in_view(mean), head.outline, head.twin)
    for photo, seen, _ in rows:
        if seen is not None:
            photo.mesh = meshes.unturn(head, seen)
    meshes.remove_pose_bias([photo.mesh for photo, _, _ in rows if photo.mesh])
    _fit_profiles(head, [(photo, points) for photo, _, points in rows if points is not None])
    TrainingSet([photo for photo, _, _ in rows], head).save(out)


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

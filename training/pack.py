"""Squeezes a training set, to send it to another machine. This is lossy.

Portraits are cut down to the head at the embedder's scale, and saved many to an AVIF picture.
Scenes are shrunk. Meshes keep their leading principal components.
"""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import typer
from PIL import Image

from ccfftool.face3d.head import VERTICES, Mesh
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections
from ccfftool.scheduling import cores

from .data.corpus import SCENES
from .data.dataset import Photo, TrainingSet, head_from, jpeg_of
from .networks.canvas import CANVAS
from .networks.embedder import TEACHER_CROP

LONGEST_SIDE, PER_SHEET, COMPONENTS, MESH_STEP = 480, 64, 160, 0.75
PLENTIFUL = ("celeba256", "fairface")
BACKDROP_STEP = 6
_TEXT = ("collection", "person", "sitting")
app = typer.Typer(add_completion=False)


def _shrunk(photo: Photo) -> tuple[np.ndarray, Photo]:
    image = photo.decode()
    if portrait := photo.collection not in SCENES:
        landmarks = photo.faces[0].landmarks
        scale = min(1, 1 / float(geometry.scale_of(TEACHER_CROP.affines(landmarks))))
    else:
        scale = min(1, LONGEST_SIDE / max(image.shape))
    image, corner = cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA), np.zeros(2, int)
    if portrait:
        corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * CANVAS.size
        spots = (geometry.apply(CANVAS.affines(landmarks), corners) * scale).astype(int)
        corner, end = np.maximum(spots.min(0), 0), spots.max(0)
        image = image[corner[1] : end[1], corner[0] : end[0]]
    return image, photo.moved(np.column_stack([np.eye(2) * scale, -corner]), b"")


def _sheet(images: list[np.ndarray], quality: int) -> np.ndarray:
    rows, columns = np.max([image.shape[:2] for image in images], 0)
    tiles = [
        np.pad(i, ((0, rows - len(i)), (0, columns - i.shape[1]), (0, 0)), "edge") for i in images
    ]
    Image.fromarray(np.vstack(tiles)).save(
        file := io.BytesIO(), "AVIF", quality=quality, max_threads=1
    )
    return np.frombuffer(file.getvalue(), np.uint8)


@app.command()
def pack(data: Path, out: Path, all_scenes: bool = True) -> None:
    """Write the set DATA as the file OUT. Only the detector needs more than a few of its scenes."""
    whole = TrainingSet.load(data)
    street = [p for p in whole.photos if p.collection == "street"][::3]  # all much alike
    scenes = [p for p in whole.photos if p.collection in SCENES and p.collection != "street"]
    if not all_scenes:
        street, scenes = [], [p for p in scenes if not len(p.faces)][::BACKDROP_STEP]
    portraits = [p for p in whole.photos if p.collection not in SCENES and len(p.faces)]
    groups = [portraits[n : n + PER_SHEET] for n in range(0, len(portraits), PER_SHEET)]
    groups += [[photo] for photo in scenes + street]

    def squeeze(group: list[Photo]) -> tuple[np.ndarray, list[tuple[int, ...]], list[Photo]]:
        images, photos = zip(*map(_shrunk, group), strict=True)
        kind = group[0].collection
        quality = 42 if kind in SCENES else 52 if kind in PLENTIFUL else 62
        return _sheet(list(images), quality), [i.shape[:2] for i in images], list(photos)

    with ThreadPoolExecutor(cores()) as pool:
        sheets, sizes, members = zip(*pool.map(squeeze, groups), strict=True)
    photos = [photo for group in members for photo in group]
    meshes = [photo.mesh for photo in photos if photo.mesh]
    flat = np.array([np.append(mesh.shape, mesh.points) for mesh in meshes])
    basis = np.linalg.eigh(np.cov(flat.T))[1][:, -COMPONENTS:].astype(np.float16)
    weights = np.linalg.pinv(basis.astype(float)) @ (flat - flat.mean(0)).T
    arrays = {key: np.array([getattr(photo, key) for photo in photos]) for key in _TEXT}
    arrays |= {key: getattr(whole.head, key) for key in ("mean", "outline", "twin")}
    arrays |= {
        "sheets": np.concatenate(sheets),
        "sheet_bytes": np.array([len(sheet) for sheet in sheets]),
        "sheet_photos": np.array([len(group) for group in members]),
        "sizes": np.concatenate(sizes),
        "faces": Detections.joined(photo.faces for photo in photos).table.astype(np.float16),
        "face_counts": np.array([len(photo.faces) for photo in photos]),
        "meshed": np.array([bool(photo.mesh) for photo in photos]),
        "poses": np.array([mesh.pose for mesh in meshes], np.float16),
        "centre": flat.mean(0),
        "basis": basis,
        "weights": np.round(weights / MESH_STEP).astype(np.int16),
    }
    with out.open("xb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


@app.command()
def unpack(packed: Path, out: Path) -> None:
    """Write the file PACKED as the set OUT."""
    a = dict(np.load(packed, allow_pickle=False))

    def split(name: str, counts: str) -> list[np.ndarray]:
        return np.split(a[name], a[counts].cumsum()[:-1])

    def cut(sheet: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        tiles = np.split(np.asarray(Image.open(io.BytesIO(sheet.tobytes()))), len(sizes))
        return [jpeg_of(tile[:h, :w], 97) for tile, (h, w) in zip(tiles, sizes, strict=True)]

    with ThreadPoolExecutor(cores()) as pool:
        cuts = pool.map(cut, split("sheets", "sheet_bytes"), split("sizes", "sheet_photos"))
    flat = (a["weights"].T * MESH_STEP).astype("f") @ a["basis"].T.astype("f") + a["centre"].astype(
        "f"
    )
    meshes = (
        Mesh(row[: 3 * VERTICES].reshape(-1, 3), pose, row[3 * VERTICES :].reshape(-1, 2))
        for row, pose in zip(flat, a["poses"].astype("f"), strict=True)
    )
    jpegs = [jpeg for group in cuts for jpeg in group]
    columns = (
        *(a[key].tolist() for key in _TEXT),
        jpegs,
        split("faces", "face_counts"),
        a["meshed"],
    )
    photos = [
        Photo(
            collection,
            person,
            sitting,
            jpeg,
            Detections(faces.astype("f")),
            next(meshes) if meshed else None,
        )
        for collection, person, sitting, jpeg, faces, meshed in zip(*columns, strict=True)
    ]
    TrainingSet(photos, head_from(a["mean"], a["outline"], a["twin"])).save(out)


if __name__ == "__main__":
    app()

"""A training set on disk: photos, and the faces that the teachers found in them.

SET/set.json        the format version, and the head's mean shape, outline and symmetry
SET/photos.parquet  a row per photo: collection, person, sitting, jpeg, faces, and the
                    mesh of its main face (shape, pose, points), or nulls. An optional column,
                    coefficients, holds those of another 3D face model
"""

import io
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.spatial import Delaunay

from ccfftool.errors import CcffError
from ccfftool.face3d.head import RING_COUNT, Head, Mesh
from ccfftool.files import atomic
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections

from .corpus import SCENES

FORMAT = 1
SURE = 0.75  # faces that score less are neither positives nor negatives


def jpeg_of(image: np.ndarray, quality: int = 95) -> bytes:
    return cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def head_from(mean: np.ndarray, outline: np.ndarray, twin: np.ndarray) -> Head:
    """Triangulate a face and its rings, spread apart so that no triangle jumps over one."""
    edge = mean[outline, :2]
    centre, points = edge.mean(0), mean[:, :2].copy()
    spokes = edge - centre
    points[outline] = centre + spokes * 1.15
    rings = [centre + spokes * 1.5 * 1.3**n for n in range(RING_COUNT)]
    triangles = Delaunay(np.concatenate([points, *rings])).simplices.astype(np.int32)
    return Head(mean, outline, twin, triangles)


@dataclass
class Photo:
    collection: str
    person: str
    sitting: str
    jpeg: bytes
    faces: Detections  # a portrait's main face is first
    mesh: Mesh | None = None
    coefficients: np.ndarray | None = None  # 300W-LP's shape, expression and texture

    def moved(self, into: np.ndarray, jpeg: bytes) -> "Photo":
        """The same labels in another picture, which the map `into` leads to."""
        mesh = self.mesh
        if mesh:
            pose = mesh.pose + np.array([0, 0, np.degrees(geometry.roll_of(into))])
            points = geometry.apply(into, mesh.points)
            mesh = Mesh(_coarse(mesh.shape), pose, _coarse(points))
        return replace(self, jpeg=jpeg, faces=self.faces.transformed(into), mesh=mesh)

    def decode(self) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is None:
            raise CcffError("the training set holds a damaged photo")
        return pixels

    @property
    def pixels(self) -> np.ndarray:
        """Backdrops are large, few and much used, so they stay decoded."""
        return self._kept if self.collection in SCENES and not len(self.faces) else self.decode()

    @cached_property
    def size(self) -> tuple[int, int]:
        return Image.open(io.BytesIO(self.jpeg)).size

    @cached_property
    def _kept(self) -> np.ndarray:
        return self.decode()


@dataclass(frozen=True)
class TrainingSet:
    photos: list[Photo]
    head: Head

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        columns = {
            key: [getattr(photo, key) for photo in self.photos]
            for key in ("collection", "person", "sitting", "jpeg")
        }
        arrays = {"faces": [photo.faces.table.ravel() for photo in self.photos]} | {
            key: [photo.mesh and getattr(photo.mesh, key).ravel() for photo in self.photos]
            for key in Mesh._fields
        }
        arrays["coefficients"] = [photo.coefficients for photo in self.photos]
        floats = {key: pa.array(rows, pa.list_(pa.float64())) for key, rows in arrays.items()}
        floats = {key: rows.cast(pa.list_(pa.float32())) for key, rows in floats.items()}
        split = [f"{key}.list.element" for key in floats]
        with atomic(folder / "photos.parquet") as draft:
            pq.write_table(
                pa.table(columns | floats),
                draft,
                4096,
                use_dictionary=False,
                compression="zstd",
                use_byte_stream_split=split,
            )
        head = {key: getattr(self.head, key).tolist() for key in ("mean", "outline", "twin")}
        with atomic(folder / "set.json") as draft:
            draft.write_text(json.dumps({"format": FORMAT, "head": head}))

    @classmethod
    def load(cls, folder: Path) -> "TrainingSet":
        if not (folder / "set.json").is_file():
            raise CcffError(f"{folder} is not a training set: it has no set.json")
        about = json.loads((folder / "set.json").read_bytes())
        if about["format"] != FORMAT:
            raise CcffError(f"{folder} has format {about['format']}; this release reads {FORMAT}")
        parts = pq.ParquetFile(folder / "photos.parquet").iter_batches(1024)
        keys = ("collection", "person", "sitting", "jpeg", "faces", *Mesh._fields, "coefficients")
        photos = [
            Photo(
                collection,
                person,
                sitting,
                jpeg,
                Detections(faces.reshape(-1, Detections.COLUMNS)),
                None if pose is None else Mesh(shape.reshape(-1, 3), pose, points.reshape(-1, 2)),
                coefficients,
            )
            for part in parts
            for collection, person, sitting, jpeg, faces, shape, pose, points, coefficients in zip(
                *(_column(part, key) for key in keys), strict=True
            )
        ]
        return cls(photos, head_from(**{k: np.array(value) for k, value in about["head"].items()}))


def _coarse(pixels: np.ndarray) -> np.ndarray:
    """To a sixteenth of a pixel, which packs into a third of the bytes."""
    return (np.round(pixels * 16) / 16).astype(np.float32)


def _column(part: pa.RecordBatch, key: str) -> np.ndarray:
    if key not in part.column_names:
        return np.full(len(part), None)
    return part[key].to_numpy(zero_copy_only=False)

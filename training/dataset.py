"""A training set on disk: photos, and the faces that the teachers found in them.

SET/set.json        the format version, and the head's mean shape, outline and symmetry
SET/photos.parquet  a row per photo: collection, person, sitting, jpeg, faces, and the
                    mesh of its main face (shape, pose, points), or nulls
"""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ccfftool.errors import CcffError
from ccfftool.files import atomic

from .corpus import SCENES
from .head import Head
from .meshes import Mesh

FORMAT = 1
SURE = 0.75  # faces that score less are neither positives nor negatives


@dataclass
class Photo:
    collection: str
    person: str
    sitting: str
    jpeg: bytes
    faces: np.ndarray  # (N, 15) as in ccfftool.detection; a portrait's main face is first
    mesh: Mesh | None = None

    def decode(self) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is None:
            raise CcffError("the training set holds a damaged photo")
        return pixels

    @property
    def pixels(self) -> np.ndarray:
        """Scenes are large and few, so they stay decoded. Portraits would fill the memory."""
        return self._kept if self.collection in SCENES else self.decode()

    @property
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
        arrays = {"faces": [photo.faces.ravel() for photo in self.photos]} | {
            key: [photo.mesh and getattr(photo.mesh, key).ravel() for photo in self.photos]
            for key in Mesh._fields
        }
        floats = {key: pa.array(rows, pa.list_(pa.float64())) for key, rows in arrays.items()}
        floats = {key: rows.cast(pa.list_(pa.float32())) for key, rows in floats.items()}
        with atomic(folder / "photos.parquet") as draft:
            pq.write_table(pa.table(columns | floats), draft)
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
        keys = ("collection", "person", "sitting", "jpeg", "faces", *Mesh._fields)
        photos = [
            Photo(
                collection,
                person,
                sitting,
                jpeg,
                faces.reshape(-1, 15),
                None if pose is None else Mesh(shape.reshape(-1, 3), pose, points.reshape(-1, 2)),
            )
            for part in parts
            for collection, person, sitting, jpeg, faces, shape, pose, points in zip(
                *(part[key].to_numpy(zero_copy_only=False) for key in keys), strict=True
            )
        ]
        return cls(photos, Head(**{key: np.array(value) for key, value in about["head"].items()}))

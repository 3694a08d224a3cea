"""Fits the 3D face model to faces in photos, with the built-in generator's pose, shape and flow."""

import cv2
import numpy as np

from ..face3d.head import Mesh, rotation
from ..face3d.morphable import Morphable
from ..ops import geometry
from ..ops.geometry import VIEW
from .faces import FaceBatch
from .generate import Generator


def fit(generator: Generator, model: Morphable, faces: FaceBatch) -> list[Mesh]:
    """A mesh for each face, in pixels of its image."""
    turned, meshes = generator(faces, ("pose", "source", "shape")), []
    outputs = (turned.outputs[name] for name in ("pose", "source", "shape"))
    for own_pose, source, offsets, affine, mirror, pose in zip(
        *outputs, turned.affines, turned.mirror, turned.poses(), strict=True
    ):
        shape = model.shape(model.fit_shape(model.head.mean + offsets))
        cells = (shape[None, :, :2] * source.shape[-1] / VIEW.size[0] - 0.5).astype(np.float32)
        planes = np.ascontiguousarray(source.transpose(1, 2, 0))
        found = cv2.remap(planes, cells, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)[0]
        # The flow places the vertices that it can see. The rest follow the turned shape.
        flowed, seen = found[:, :2], found[:, 2:]
        rigid, clear = shape @ rotation(own_pose)[:2].T, seen[:, 0] >= np.median(seen)
        rigid = geometry.apply(geometry.similarity(rigid[clear], flowed[clear]), rigid)
        points = geometry.apply(affine, rigid + seen * (flowed - rigid))
        meshes.append(Mesh(shape, pose, points[model.head.twin] if mirror else points))
    return meshes

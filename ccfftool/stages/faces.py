"""The faces that a stage is given: each is an image's number, and five landmarks in it."""

from typing import NamedTuple

import numpy as np

from ..ops.geometry import Template
from ..ops.kernels import ImageBatch


class FaceBatch(NamedTuple):
    images: ImageBatch
    image_index: np.ndarray  # (N,)
    landmarks: np.ndarray  # (N, 5, 2)

    def crops(self, template: Template) -> np.ndarray:
        """uint8 (N, H, W, 3) RGB, on the host. Past an image's edge they are grey."""
        affines = template.affines(self.landmarks)
        cut = self.images.align(self.image_index, affines, template.size, fill=128)
        return self.images.stream.download(cut)[0]

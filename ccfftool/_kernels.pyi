from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

with_cuda: bool

def cuda_devices() -> int: ...
def align(
    images: tuple[object, ...],
    maps: ArrayLike,
    out: object,
    mean: Sequence[float],
    std: Sequence[float],
    bgr: bool,
    fill: float | None,
    stream: int,
    /,
) -> None: ...
def resize(
    images: tuple[object, ...],
    steps: ArrayLike,
    out: object,
    mean: Sequence[float],
    std: Sequence[float],
    bgr: bool,
    fill: float,
    stream: int,
    /,
) -> None: ...
def pack(
    batch: object,
    mirror: Sequence[bool],
    out: object,
    mean: Sequence[float],
    std: Sequence[float],
    bgr: bool,
    stream: int,
    /,
) -> None: ...
def rasterize(
    vertices: ArrayLike, triangles: ArrayLike, height: int, width: int, /
) -> np.ndarray: ...

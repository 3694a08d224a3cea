from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

with_cuda: bool

class Images:
    def __init__(self, arrays: tuple[object, ...], /) -> None: ...
    def sizes(self) -> np.ndarray: ...

def cuda_devices() -> int: ...
def cuda_driver() -> int: ...
def align(
    images: Images,
    index: ArrayLike,
    affines: ArrayLike,
    out: object,
    mean: Sequence[float],
    std: Sequence[float],
    bgr: bool,
    fill: float | None,
    stream: int,
    /,
) -> None: ...
def resize(
    images: Images,
    index: ArrayLike,
    windows: ArrayLike,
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
def unblend(
    crops: Images,
    views: object,
    source: object,
    blend: object,
    mirror: Sequence[bool],
    out: object,
    stream: int,
    /,
) -> None: ...
def enlarge(
    images: Images,
    index: ArrayLike,
    affines: ArrayLike,
    parts: object,
    out: object,
    stream: int,
    /,
) -> None: ...
def decode_boxes(grid: object, logit: float, out: object, stream: int, /) -> None: ...
def nms(image_index: ArrayLike, faces: ArrayLike, most: float, span: float, /) -> np.ndarray: ...
def vote(
    anchor_index: ArrayLike,
    anchors: ArrayLike,
    image_index: ArrayLike,
    candidates: ArrayLike,
    least: float,
    /,
) -> tuple[np.ndarray, np.ndarray]: ...
def rasterize(
    vertices: ArrayLike, triangles: ArrayLike, height: int, width: int, /
) -> np.ndarray: ...
def tone_map(
    pixels: ArrayLike, linear: ArrayLike, gain: ArrayLike, matrix: ArrayLike, coded: ArrayLike, /
) -> np.ndarray: ...

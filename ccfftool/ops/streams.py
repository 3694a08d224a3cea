"""A stream holds one batch's pixels while it is worked on: on the host, or on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Array = Any  # a NumPy array, or a backends.device.DeviceArray


class Stream:
    """The host's stream, on which nothing has to move. Any number of threads may share it."""

    handle = 0  # the CUDA stream's

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """An array to fill. It lasts until the stream is next asked for that name."""
        return np.empty(shape, dtype)

    def upload(self, name: str, images: Sequence[Array]) -> Sequence[Array]:
        return images

    def download(self, *arrays: Array) -> Sequence[np.ndarray]:
        """The arrays on the host, once all earlier work is done. They are the caller's to keep."""
        return arrays


class HostStream(Stream):
    """One batch's own. It keeps the networks' input, since fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._input = np.empty(0, np.float32)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        if name != "input":
            return np.empty(shape, dtype)
        if len(self._input) < (size := math.prod(shape)):
            self._input = np.empty(size, np.float32)
        return self._input[:size].reshape(shape)


HOST = Stream()

"""Arrays on a GPU, and the stream that holds them, with its own buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ..ops.streams import Array, Stream

if TYPE_CHECKING:
    from .cuda import Driver

_ALIGNMENT, _SMALLEST = 256, 1 << 20


@dataclass(slots=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: object  # keeps the memory alive
    strides: tuple[int, ...] | None = None  # None is contiguous

    @classmethod
    def of(cls, array: Any) -> "DeviceArray":
        face = array.__cuda_array_interface__
        return cls(
            face["data"][0],
            tuple(face["shape"]),
            np.dtype(face["typestr"]),
            array,
            face.get("strides"),
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        place = {"data": (self.address, False), "shape": self.shape, "strides": self.strides}
        return {"version": 3, "typestr": self.dtype.str} | place

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        return self.rows(start, stop - start)

    def rows(self, start: int, count: int) -> "DeviceArray":
        """These may reach past the array's end, if its buffer does."""
        address = self.address + start * self._step()
        return DeviceArray(address, (count, *self.shape[1:]), self.dtype, self.owner, self.strides)

    def unstacked(self) -> list["DeviceArray"]:
        step, shape, strides = self._step(), self.shape[1:], self.strides and self.strides[1:]
        return [
            DeviceArray(self.address + n * step, shape, self.dtype, self.owner, strides)
            for n in range(len(self))
        ]

    def _step(self) -> int:
        return self.strides[0] if self.strides else math.prod(self.shape[1:]) * self.dtype.itemsize


class GpuStream(Stream):
    """Buffers only grow, so that a recorded CUDA graph finds its arrays where it left them."""

    def __init__(self, driver: "Driver", setup: RLock) -> None:
        self.driver, self.handle, self._setup = driver, driver.new_stream(), setup
        self.plans: dict[object, Any] = {}  # what the networks have prepared for these buffers
        self._blocks: dict[str, Any] = {}
        self._pinned: dict[str, np.ndarray] = {}

    def buffer(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32
    ) -> DeviceArray:
        dtype = np.dtype(dtype)
        # A network may round its batch up, by less than half.
        size = math.prod(shape) * dtype.itemsize * (3 if name == "input" else 2) // 2
        if name not in self._blocks or self._blocks[name].size < size:
            with self._setup:
                self.driver.wait(self.handle)
                if (
                    self._blocks.pop(name, None) and name not in self._pinned
                ):  # no graph reads those
                    self.plans.clear()
                self._blocks[name] = self.driver.allocate(_roomy(size), self.handle)
        return DeviceArray(self._blocks[name].address, shape, dtype, self._blocks[name])

    def upload(self, name: str, images: Sequence[Array]) -> Sequence[Array]:
        """One copy takes them all. Something must be downloaded before `name` is used again."""
        on_host = [image for image in images if isinstance(image, np.ndarray)]
        if not on_host:
            return images
        size = sum(image.nbytes for image in on_host)
        staged = self._staging(name, size)
        np.concatenate([image.ravel().view(np.uint8) for image in on_host], out=staged)
        block, placed = self.buffer(name, (size,), np.uint8), []
        self.driver.to_device(address := block.address, staged, self.handle)
        for image in images:
            if isinstance(image, np.ndarray):
                image, address = (
                    DeviceArray(address, image.shape, image.dtype, block),
                    address + image.nbytes,
                )
            placed.append(image)
        return placed

    def download(self, *arrays: Array) -> Sequence[np.ndarray]:
        starts = np.cumsum([0, *(-(-a.nbytes // _ALIGNMENT) * _ALIGNMENT for a in arrays)])
        staged = self._staging("download", int(starts[-1]))
        parts = [staged[start : start + a.nbytes] for start, a in zip(starts, arrays, strict=False)]
        for part, array in zip(parts, arrays, strict=True):
            if array.nbytes:
                self.driver.to_host(part, array.address, self.handle)
        self.driver.wait(self.handle)
        return [p.view(a.dtype).reshape(a.shape).copy() for p, a in zip(parts, arrays, strict=True)]

    def empty(self) -> None:
        """Give back all the memory."""
        with self._setup:
            self.driver.wait(self.handle)
            for held in (self.plans, self._blocks, self._pinned):
                held.clear()

    def _staging(self, name: str, size: int) -> np.ndarray:
        if name not in self._pinned or len(self._pinned[name]) < size:
            with self._setup:
                self._pinned[name] = self.driver.pinned(_roomy(size))
        return self._pinned[name][:size]


def _roomy(size: int) -> int:
    return 1 << (max(size, _SMALLEST) - 1).bit_length()

"""Back ends: each runs ONNX graphs on one kind of hardware."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ..errors import PhotoError
from ..models.cards import Model
from ..ops.kernels import Size
from ..ops.streams import HOST, Array, Stream

LARGEST_CANVAS = 1024  # the side of a detector's input. A larger picture is scanned in tiles
# float32 (N, 3, H, W) in; the graph's outputs by name, in the graph's order, out. All are on the
# stream, and the outputs last until the network next runs there.
Network = Callable[[Array, Stream], dict[str, Array]]


@dataclass(frozen=True)
class Limits:
    """The most that one batch holds."""

    photos: int
    pixel_bytes: int  # of decoded photos
    faces: int
    canvas_pixels: int  # of the detector's input

    def scaled(self, factor: float) -> "Limits":
        return Limits(*(max(1, int(value * factor)) for value in vars(self).values()))


class Backend(ABC):
    name: str
    limits: Limits
    helpers_after: float = math.inf  # batches: a job this long repays starting other processes

    @abstractmethod
    def load(self, model: Model) -> Network: ...

    def stream(self) -> AbstractContextManager[Stream]:
        """A stream for one batch. This may wait for one to come free."""
        return nullcontext(HOST)

    def canvas(self, size: Size) -> Size:
        """The canvas for a picture of this size. There are few, since each is prepared once."""
        width, height = (side + -side % (32 if side <= 512 else 64) for side in size)
        return width, height

    def canvases(self, size: Size) -> int:
        """How many canvases of this size the detector takes at once."""
        return max(1, self.limits.canvas_pixels // math.prod(size))

    def adopt(self, array: object) -> Array:
        """Take in an array that has `__cuda_array_interface__`."""
        raise PhotoError("an array on a GPU needs the tensorrt or torch back end")

    def undisturbed(self) -> AbstractContextManager[None]:
        """Held while the caller's own code is not running."""
        return nullcontext()

    def helpers(self, most: int) -> list[Callable[[], "Backend"]]:
        """A way for each further process to open its own back end."""
        return []

    def shrink(self) -> bool:
        """Halve the batches after running out of memory, unless that cannot help."""
        return False

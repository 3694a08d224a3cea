"""Groups inputs into batches. A video's frames are scanned and steadied on the way."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

from . import scheduling
from .media.frames import Frame, in_video
from .media.inputs import Item
from .pipeline import Pipeline
from .stages.steady import steadied

Batch = list[Item]
Map = Callable[[Callable[[Batch], Batch], Iterable[Batch]], Iterable[Batch]]


def batches(pipeline: Pipeline, items: Iterable[Item], mapped: Map = map) -> Iterator[Batch]:
    """In order, and each of photos or of frames alone. `mapped` runs the scans."""
    limits = pipeline.backend.limits

    def weight(item: Item) -> float:
        size = item.content.bytes if isinstance(item.content, Frame) else item.stamp[0]
        return max(1 / limits.photos, size / limits.pixel_bytes)

    for filmed, alike in groupby(items, in_video):
        if filmed:
            scanned = mapped(pipeline.scan, scheduling.batches(alike, weight))
            yield from scheduling.batches(steadied(chain.from_iterable(scanned)), weight)
        else:
            yield from scheduling.batches(alike, weight)

"""Finds a run's inputs again, to show its faces as they were photographed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from .. import scheduling
from ..errors import PhotoError
from ..frontalizer import EVERYTHING
from ..media import decoding
from ..media.frames import Frame, is_video, unrolled
from ..media.inputs import Item, Walker
from ..ops import geometry
from ..ops.geometry import VIEW
from ..ops.kernels import ImageBatch
from ..stages.faces import FaceBatch

Row = Mapping[str, Any]
COLUMNS = ("source", "source_bytes", "frame", "landmarks")  # what a row must have


class Sighting(NamedTuple):
    """The wanted faces of one photo or frame."""

    numbers: list[int]  # of their rows
    faces: FaceBatch


def roots_of(folder: Path, record: Row) -> dict[str, Path]:
    """Each input that is still there: where it was, or where it has moved to with the run."""
    places = {
        name: [path for path in (Path(absolute), folder.resolve() / relative) if path.exists()]
        for name, (absolute, relative) in record["inputs"].items()
    }
    return {name: paths[0].resolve() for name, paths in places.items() if paths}


def map_faces[T](
    work: Callable[[Sighting], T], rows: Sequence[Row], roots: dict[str, Path], zooms: np.ndarray
) -> Iterator[T]:
    """Work on each picture that the rows are from, on every core.

    A picture is decoded finely enough for each row's zoom, where 1 is a 128 px view. One that is
    gone, unreadable or of another size is passed over.
    """
    wanted: dict[str, dict[int | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, row in enumerate(rows):
        wanted[row["source"]][row["frame"]].append(number)

    def look(job: tuple[Any, list[int]]) -> list[T]:
        content, numbers = job
        landmarks = np.array([rows[number]["landmarks"] for number in numbers])
        shrink = float((geometry.scale_of(VIEW.affines(landmarks)) / zooms[numbers]).min())
        with suppress(PhotoError):
            if isinstance(content, Frame):
                picture = decoding.Picture(content.pixels())
            else:
                picture = decoding.decode(content, lambda _: shrink)
            index = np.zeros(len(numbers), int)
            faces = FaceBatch(ImageBatch([picture.pixels]), index, landmarks / picture.scale)
            return [work(Sighting(numbers, faces))]
        return []

    def jobs() -> Iterator[tuple[Any, list[int]]]:
        on_the_way = {*wanted, *(str(up) for name in wanted for up in PurePosixPath(name).parents)}
        for item in Walker(EVERYTHING.extensions, on_the_way.__contains__).all(roots):
            if (frames := wanted.get(item.source)) and not isinstance(item.content, Exception):
                for content, numbers in _pictures(item, frames):
                    if rows[numbers[0]]["source_bytes"] == item.stamp[0]:
                        yield content, numbers

    for done in scheduling.ordered_map(look, jobs() if rows else (), scheduling.cores()):
        yield from done


def crops_of(rows: Sequence[Row], roots: dict[str, Path]) -> dict[int, np.ndarray]:
    """By row, each face that is at hand, framed as a 128 px view and not turned."""

    def cut(seen: Sighting) -> dict[int, np.ndarray]:
        return dict(zip(seen.numbers, seen.faces.crops(VIEW), strict=True))

    found = map_faces(cut, rows, roots, np.ones(len(rows)))
    return {n: crop for crops in found for n, crop in crops.items()}


def _pictures(item: Item, frames: dict[int | None, list[int]]) -> Iterator[tuple[Any, list[int]]]:
    if not is_video(item):
        if None in frames:
            yield item.content, frames[None]
        return
    left = dict(frames)
    with closing(unrolled([item], 1, {})) as decoded:
        for _, frame, *_ in decoded:
            if isinstance(frame, Frame) and frame.number in left:
                yield frame, left.pop(frame.number)
            if not left:
                return

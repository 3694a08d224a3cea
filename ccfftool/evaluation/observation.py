"""Frontalizes each sample of a protocol, and has the judge look at it before and after."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np

from ..errors import CcffError, PhotoError
from ..frontalizer import Frontalizer
from ..media import decoding
from ..media.inputs import Item
from ..ops import geometry, kernels
from ..ops.geometry import VIEW
from ..pipeline import GEOMETRY, Located, Pipeline
from .judge import Judge
from .protocols import Sample

KEPT_PICTURES = 3000  # for the contact sheet and KID
SOURCE = VIEW.scaled(2)  # so that the photo's own detail reaches the judge
BOX_MARGIN = 0.6


@dataclass(frozen=True)
class Observation:
    """Each pair is of the source face, then of its view."""

    vectors: tuple[np.ndarray, np.ndarray]
    yaws: tuple[float, float]  # by the judge
    turn: float  # the source's yaw, by the product
    skin_shift: float
    pictures: tuple[np.ndarray, np.ndarray] | None


def observe(
    samples: Sequence[Sample],
    frontalizer: Frontalizer,
    judge: Judge,
    progress: Callable[[int, int], None],
) -> dict[Sample, Observation]:
    """A sample with no face found is left out."""
    kept = set(np.random.default_rng(0).permutation(len(samples))[:KEPT_PICTURES].tolist())

    def work(pipeline: Pipeline, items: list[Item]) -> dict[Sample, Observation]:
        def describe(located: Located) -> list[Observation]:
            faces, observations = located.faces, []
            generated = pipeline.generate(faces, GEOMETRY)
            turns = pipeline.geometry_of(faces, generated).poses[:, 0]
            crops, affines = faces.crops(SOURCE), SOURCE.affines(faces.landmarks)
            known = geometry.apply(geometry.invert(affines), faces.landmarks)
            source_yaws, source_vectors = judge(list(crops), known)
            view_yaws, view_vectors = judge(list(generated.views))
            for n, item in enumerate(located.items):
                source = cv2.resize(crops[n], VIEW.size, interpolation=cv2.INTER_AREA)
                view = generated.views[n].copy()
                observations.append(
                    Observation(
                        vectors=(source_vectors[n], view_vectors[n]),
                        yaws=(source_yaws[n], view_yaws[n]),
                        turn=turns[n],
                        skin_shift=skin_shift(source, view, turns[n]),
                        pictures=(source, view) if int(item.source) in kept else None,
                    )
                )
            return observations

        photos = pipeline.run([_cut(item, samples[int(item.source)]) for item in items], describe)
        for photo in photos:
            if photo.error:
                raise CcffError(f"{samples[int(photo.item.source)].path}: {photo.error}")
        progress(int(items[-1].source) + 1, len(samples))
        return {samples[int(photo.item.source)]: photo.faces[0] for photo in photos if photo.faces}

    items = (Item(str(number), str(sample.path)) for number, sample in enumerate(samples))
    with closing(frontalizer.map_batches(items, work, here=True)) as batches:
        return {sample: seen for batch in batches for sample, seen in batch.items()}


def _cut(item: Item, sample: Sample) -> Item:
    """A sample with a box becomes the part of its photo that has that box in the middle."""
    if not sample.box:
        return item
    corner, size = np.reshape(sample.box, (2, 2))
    side = size.max() * (1 + 2 * BOX_MARGIN)
    try:
        pixels = decoding.decode(sample.path).pixels
    except PhotoError as error:
        return item._replace(content=error)
    affine = np.column_stack([np.eye(2) * side / 256, corner + size / 2 - side / 2])
    return item._replace(content=kernels.align([pixels], affine[None], (256, 256))[0])


def skin_shift(source: np.ndarray, view: np.ndarray, yaw: float) -> float:
    """CIE76 delta E between the medians of the near cheek, before and after."""

    def cheek(picture: np.ndarray, angle: float) -> np.ndarray:
        # On the mean head it lies 22 px from the midline, and 3 px before the eyes and mouth.
        x = round(64 - np.copysign(1, yaw) * (22 * np.cos(angle) - 3 * np.sin(angle)))
        return np.median(
            cv2.cvtColor(picture[66:78, x - 5 : x + 5] / np.float32(255), cv2.COLOR_RGB2Lab), (0, 1)
        )

    return float(np.linalg.norm(cheek(source, np.radians(abs(yaw))) - cheek(view, 0)))

"""`prepare`: plain photos to a training set, with the built-in models alone."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ccfftool import Frontalizer, Settings
from ccfftool.errors import CcffError
from ccfftool.face3d.morphable import Morphable
from ccfftool.media.inputs import Item
from ccfftool.ops import geometry
from ccfftool.ops.geometry import VIEW, Template
from ccfftool.pipeline import Located, Pipeline
from ccfftool.results import Selection, Summary
from ccfftool.stages import fit

from .data import layouts, pairs
from .data.dataset import Photo, TrainingSet, jpeg_of
from .data.layouts import Label, Layout

KEPT = Template((176, 160), ((88.0, 72.0), (88.0, 108.0)))  # a view, with room to turn the head
PREVIEW = "preview.png"


@dataclass(frozen=True)
class Prepared:
    summary: Summary
    bins: dict[int, int]  # the faces kept at each yaw
    frontals: int  # each gives profiled pairs
    real_pairs: int
    people: int


def prepare(
    inputs: Sequence[Path],
    out: Path,
    layout: Layout,
    faces: Selection | None,
    cap: int,
    report: Callable[[str, str], None],
) -> Prepared:
    """`report` is given each input that fails, and the cause."""
    if out.is_file() or any(out.glob("[!.]*")):
        raise CcffError(f"{out} holds other files: prepare into a new folder")
    # A label is about one face, so then only one is taken.
    labelled = layout != "plain" or any(path.suffix.lower() == ".csv" for path in inputs)
    if labelled and faces == "all":
        raise CcffError("a labelled photo gives one face: choose largest or central")
    frontalizer = Frontalizer(Settings(faces or ("central" if labelled else "all")))
    model, labels, summary = Morphable.load(), deque[Label](), Summary(0, 0)
    bins: dict[int, list[Photo]] = {n: [] for n in range(-6, 7)}
    seen, rng = Counter[int](), np.random.default_rng(0)

    def items() -> Iterator[Item]:
        for item, label in layouts.read(inputs, layout):
            labels.append(label)
            yield item

    with closing(frontalizer.map_batches(items(), partial(_cut_out, model), here=True)) as batches:
        for source, error, found in (each for batch in batches for each in batch):
            label = labels.popleft()
            summary.count(len(found), error)
            if error:
                report(source, error)
            for photo in (_labelled(photo, label) for photo in found):
                # Reservoir sampling: a full bin keeps each of its faces with the same chance.
                kept = bins[number := pairs.yaw_bin(pairs.mesh_of(photo).pose[0])]
                seen[number] += 1
                if len(kept) < cap:
                    kept.append(photo)
                elif (place := int(rng.integers(seen[number]))) < cap:
                    kept[place] = photo
    data = TrainingSet([photo for kept in bins.values() for photo in kept], model.head)
    if not data.photos:
        raise CcffError("no face was found to train on")
    drawn = pairs.FacePairs(data, VIEW)
    try:
        data.save(out)
        _preview(drawn, rng).tofile(out / PREVIEW)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror or error}") from error
    counts = {n * pairs.BIN_DEGREES: len(kept) for n, kept in bins.items()}
    return Prepared(summary, counts, len(drawn.frontals), len(drawn.real), len(drawn.people))


def _cut_out(
    model: Morphable, pipeline: Pipeline, items: list[Item]
) -> list[tuple[str, str | None, list[Photo]]]:
    def describe(located: Located) -> list[Photo]:
        faces = located.faces
        meshes = fit.fit(pipeline.builtin_generator, model, faces)
        found = located.detections.scaled([1 / picture.scale for picture in located.pictures])
        into_crops = geometry.invert(KEPT.affines(faces.landmarks))
        return [
            Photo("prepared", "", "", b"", found[[n]], mesh).moved(into_crops[n], jpeg_of(crop, 92))
            for n, (mesh, crop) in enumerate(zip(meshes, faces.crops(KEPT), strict=True))
        ]

    return [(done.item.source, done.error, done.faces) for done in pipeline.run(items, describe)]


def _labelled(photo: Photo, label: Label) -> Photo:
    mesh = pairs.mesh_of(photo)
    if label.turn is not None:
        mesh = mesh._replace(pose=np.append(np.copysign(label.turn, mesh.pose[0]), mesh.pose[1:]))
    return replace(
        photo,
        person=label.person,
        sitting=label.sitting,
        mesh=mesh,
        coefficients=label.coefficients,
    )


def _preview(faces: pairs.FacePairs, rng: np.random.Generator) -> np.ndarray:
    """Rows of profiled pairs, and of real ones if there are any, as a PNG."""
    rows = [
        np.hstack(
            [
                shot.crop
                for _ in range(4)
                for shot in faces.pair(rng, real=bool(faces.real) and n > 2)
            ]
        )
        for n in range(6)
    ]
    return cv2.imencode(".png", np.vstack(rows)[..., ::-1])[1]

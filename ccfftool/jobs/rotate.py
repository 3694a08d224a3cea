"""`rotate`: each face at chosen angles, by the 3D renderer or a CCFF-GAN run's G_FN."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import CcffError
from ..face3d.head import Mesh
from ..face3d.morphable import Morphable
from ..face3d.render import Subject
from ..files import PathLike, atomic
from ..frontalizer import Frontalizer
from ..layout import ROTATED
from ..media import views
from ..media.inputs import Item, Walker, name_roots
from ..models import cards
from ..ops import kernels
from ..ops.geometry import VIEW
from ..ops.streams import HOST
from ..pipeline import Located, Outcome, Pipeline
from ..results import Selection, Settings, Summary
from ..stages import fit
from ..stages.faces import FaceBatch

SEEN_ENOUGH = 12  # degrees: a photo turned less than this shows both sides of the face


class Profiler:
    """Turns the photo itself where it shows enough, and otherwise its frontal view."""

    def __init__(self) -> None:
        self._model = Morphable.load()

    def __call__(
        self, pipeline: Pipeline, located: Located, yaws: Sequence[float]
    ) -> list[list[np.ndarray]]:
        generator, head = pipeline.builtin_generator, self._model.head
        meshes = fit.fit(generator, self._model, located.faces)
        fronts = generator(located.faces, ()).views

        def turned(image: np.ndarray, mesh: Mesh, front: np.ndarray, yaw: float) -> np.ndarray:
            side = -1 if (yaw or mesh.pose[0]) < 0 else 1
            if not -SEEN_ENOUGH < mesh.pose[0] * side < abs(yaw) + 3:
                image, mesh = front, Mesh(mesh.shape, np.zeros(3), mesh.shape[:, :2])
            subject = Subject.of(head, image, mesh, side < 0)
            # Drawn large, then shrunk: the renderer takes one sample for each pixel.
            large = VIEW.scaled(3)
            picture = subject.render(subject.framed(np.array([abs(yaw), 0, 0]), large), large.size)[
                0
            ]
            return kernels.align([picture], VIEW.within(large)[None], VIEW.size)[0, :, ::side]

        return [
            [turned(picture.pixels, mesh, front, yaw) for yaw in yaws]
            for picture, mesh, front in zip(located.pictures, meshes, fronts, strict=True)
        ]


class Learned:
    """A CCFF-GAN run's generators: G_NF, if the face is turned, then G_FN."""

    def __init__(self, run: Path, pipeline: Pipeline) -> None:
        model = cards.find_rotator(run)
        self._convention, self._network = model.convention, pipeline.backend.load(model)

    def __call__(
        self, pipeline: Pipeline, located: Located, yaws: Sequence[float]
    ) -> list[list[np.ndarray]]:
        c, turned = self._convention, []

        def cut(faces: FaceBatch) -> np.ndarray:
            return faces.images.align(
                faces.image_index, c.template.affines(faces.landmarks), c.template.size, c.norm
            )

        frontal = (
            abs(pipeline.builtin_generator(located.faces, ("pose",)).poses()[:, 0]) < SEEN_ENOUGH
        )
        crops = np.where(
            frontal[:, None, None, None],
            cut(located.faces),
            cut(pipeline.generate(located.faces, ()).framed),
        )
        affines = np.tile(VIEW.within(c.view), (len(crops), 1, 1))
        for yaw in yaws:
            planes = np.concatenate([crops, np.full_like(crops[:, :1], yaw / 90)], 1)
            packed = kernels.pack(self._network(planes, HOST)["view"], [False] * len(crops), c.norm)
            turned.append(kernels.align(list(packed), affines, VIEW.size))
        return [list(each) for each in zip(*turned, strict=True)]


def rotate(
    inputs: Iterable[PathLike],
    out: Path,
    yaws: Sequence[float],
    faces: Selection,
    generator: str,
    format: views.Format,
    report: Callable[[str, str], None],
) -> Summary:
    """Write each face at each yaw. `report` is given each input that fails, and the cause."""
    summary = Summary(0, 0)
    items = Walker(passed_over=summary.passed_over).some(name_roots(inputs))
    frontalizer = Frontalizer(Settings(faces, generator=generator), backend="cpu")
    turn = Profiler() if generator == "builtin" else Learned(Path(generator), frontalizer.pipeline)

    def describe(pipeline: Pipeline, located: Located) -> list[list[bytes]]:
        return [
            [views.encode(np.ascontiguousarray(picture), format) for picture in pictures]
            for pictures in turn(pipeline, located, yaws)
        ]

    def work(pipeline: Pipeline, batch: list[Item]) -> list[Outcome[list[bytes]]]:
        return pipeline.run(batch, partial(describe, pipeline))

    try:
        if out.exists() and not (out / ROTATED).exists() and any(out.iterdir()):
            raise CcffError(f"{out} holds other files. Use another --out folder.")
        out.mkdir(parents=True, exist_ok=True)
        (out / ROTATED).touch()
        with closing(frontalizer.map_batches(items, work, here=True)) as batches:
            for photo in (photo for photos in batches for photo in photos):
                photo.error = photo.error or _write(photo, out, yaws, format)
                summary.count(0 if photo.error else len(photo.faces), photo.error)
                if photo.error:
                    report(photo.item.source, photo.error)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror}") from error
    return summary


def _write(
    photo: Outcome[list[bytes]], out: Path, yaws: Sequence[float], format: views.Format
) -> str | None:
    files = {
        out / views.picture_path(photo.item.source, f"{number}_yaw{yaw:+g}", format): content
        for number, contents in enumerate(photo.faces)
        for yaw, content in zip(yaws, contents, strict=True)
    }
    for path in files:
        if os.path.lexists(path) and not views.is_view(path):
            return f"another file is in the way of its picture: {path}"
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path, sync=False) as draft:
            draft.write_bytes(content)
    return None

"""`rotate`: each face at chosen angles, by the 3D profiler or a CCFF-GAN run's G_FN."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from . import fitting, kernels, models, views
from .errors import CcffError
from .files import atomic
from .frontalizer import Frontalizer
from .geometry import VIEW
from .head import Mesh
from .inputs import Item, PathLike, Walker, name_roots
from .job import Summary
from .lanes import HOST
from .layout import ROTATED
from .morphable import Morphable
from .pipeline import Group, Photo, Pipeline
from .profiler import Subject
from .results import Selection, Settings
from .stages import Faces

SEEN_ENOUGH = 12  # degrees: a photo turned less than this shows both sides of the face


class Profiler:
    """Turns the photo itself where it shows enough, and otherwise its frontal view."""

    def __init__(self) -> None:
        self._model = Morphable.load()

    def __call__(
        self, pipeline: Pipeline, group: Group, yaws: Sequence[float]
    ) -> list[list[np.ndarray]]:
        generator, head = pipeline.builtin_generator, self._model.head
        meshes = fitting.fit(generator, self._model, group.faces)
        fronts = generator(group.faces, ()).views

        def turned(image: np.ndarray, mesh: Mesh, front: np.ndarray, yaw: float) -> np.ndarray:
            side = -1 if (yaw or mesh.pose[0]) < 0 else 1
            if not -SEEN_ENOUGH < mesh.pose[0] * side < abs(yaw) + 3:
                image, mesh = front, Mesh(mesh.shape, np.zeros(3), mesh.shape[:, :2])
            subject = Subject.of(head, image, mesh, side < 0)
            # Drawn large, then shrunk: the profiler takes one sample for each pixel.
            large = VIEW.scaled(3)
            picture = subject.render(subject.framed(np.array([abs(yaw), 0, 0]), large), large.size)[
                0
            ]
            return kernels.align([picture], VIEW.within(large)[None], VIEW.size)[0, :, ::side]

        return [
            [turned(picture.pixels, mesh, front, yaw) for yaw in yaws]
            for picture, mesh, front in zip(group.pictures, meshes, fronts, strict=True)
        ]


class Learned:
    """A CCFF-GAN run's generators: G_NF, if the face is turned, then G_FN."""

    def __init__(self, run: Path, pipeline: Pipeline) -> None:
        model = models.find_rotator(run)
        self._convention, self._network = model.convention, pipeline.backend.load(model)

    def __call__(
        self, pipeline: Pipeline, group: Group, yaws: Sequence[float]
    ) -> list[list[np.ndarray]]:
        c, turned = self._convention, []

        def cut(faces: Faces) -> np.ndarray:
            return faces.album.align(
                faces.owners, c.template.maps(faces.landmarks), c.template.size, c.norm
            )

        frontal = (
            abs(pipeline.builtin_generator(group.faces, ("pose",)).poses()[:, 0]) < SEEN_ENOUGH
        )
        crops = np.where(
            frontal[:, None, None, None],
            cut(group.faces),
            cut(pipeline.generate(group.faces, ()).framed),
        )
        maps = np.tile(VIEW.within(c.view), (len(crops), 1, 1))
        for yaw in yaws:
            planes = np.concatenate([crops, np.full_like(crops[:, :1], yaw / 90)], 1)
            packed = kernels.pack(self._network(planes, HOST)["view"], [False] * len(crops), c.norm)
            turned.append(kernels.align(list(packed), maps, VIEW.size))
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

    def describe(pipeline: Pipeline, group: Group) -> None:
        for photo, pictures in zip(group.photos, turn(pipeline, group, yaws), strict=True):
            photo.faces.append([views.encode(np.ascontiguousarray(p), format) for p in pictures])

    def work(pipeline: Pipeline, batch: list[Item]) -> list[Photo]:
        return pipeline.run(batch, partial(describe, pipeline))

    try:
        if out.exists() and not (out / ROTATED).exists() and any(out.iterdir()):
            raise CcffError(f"{out} holds other files. Use another --out folder.")
        out.mkdir(parents=True, exist_ok=True)
        (out / ROTATED).touch()
        with closing(frontalizer.stream(items, work, here=True)) as stream:
            for photo in (photo for photos in stream for photo in photos):
                photo.error = photo.error or _write(photo, out, yaws, format)
                summary.count(0 if photo.error else len(photo.faces), photo.error)
                if photo.error:
                    report(photo.item.source, photo.error)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror}") from error
    return summary


def _write(photo: Photo, out: Path, yaws: Sequence[float], format: views.Format) -> str | None:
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

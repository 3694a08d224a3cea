"""Learns the 3D morphable face model from a training set's meshes and photos."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from ccfftool.errors import CcffError
from ccfftool.face3d.head import VERTICES
from ccfftool.face3d.morphable import Morphable

from .data.dataset import TrainingSet

MOST_TURNED = 25  # degrees: past this, a mesh's depth and the far side's colours are unsound


def _components(centred: np.ndarray, count: int, what: str) -> np.ndarray:
    rows = centred.reshape(len(centred), 3 * VERTICES)
    if len(rows) <= count:
        raise CcffError(f"{count} {what} coefficients need more than {len(rows)} samples")
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    return (axes * np.sqrt(variances.clip(1e-9))).T[::-1][:count].reshape(count, VERTICES, 3)


def learn(data: TrainingSet, shape: int, expression: int, texture: int) -> Morphable:
    """Shape is how people's mean faces differ, and expression how one person's photos do."""
    faces = [
        (p, p.mesh) for p in data.photos if p.mesh and abs(p.mesh.pose[:2]).max() < MOST_TURNED
    ]
    people = defaultdict(list)
    for photo, mesh in faces:
        if photo.person:
            people[photo.person].append(mesh.shape)
    groups = [np.array(shapes, float) for shapes in people.values() if len(shapes) > 1]
    if not groups:
        raise CcffError("learning a face model needs several photos of each of many people")
    model = Morphable(
        data.head,
        np.zeros((VERTICES, 3)),
        _components(np.array([g.mean(0) for g in groups]) - data.head.mean, shape, "shape"),
        _components(np.concatenate([g - g.mean(0) for g in groups]), expression, "expression"),
        np.zeros((0, VERTICES, 3)),
    )
    colours = np.array([model.colours(photo.pixels, mesh) for photo, mesh in faces], np.float32)
    basis = _components(colours - colours.mean(0), texture, "texture")
    return replace(model, texture_mean=colours.mean(0), texture_basis=basis)


def main(data: Path, out: Path, shape: int = 64, expression: int = 29, texture: int = 40) -> None:
    """Learn a face model from the set DATA, and write it to the new folder OUT."""
    model = learn(TrainingSet.load(data), shape, expression, texture)
    out.mkdir(parents=True)
    model.save(out)


if __name__ == "__main__":
    typer.run(main)

"""How well the templates match other projects' crops, and how given faces are aligned."""

import csv
import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np
import typer
from PIL import Image

from ccfftool import Frontalizer, Settings
from ccfftool.ops import geometry
from ccfftool.ops.framings import FRAMINGS

app = typer.Typer(add_completion=False)
SIDE = 112


@app.command()
def templates(london: Path, yunet: Path) -> None:
    """London's front views: how far the face's points move when YuNet's landmarks align it."""
    paths = sorted(london.rglob("*_front.jpg"))
    ours = np.array([face.landmarks for face in Frontalizer(Settings("central")).faces(paths)])
    peer = cv2.FaceDetectorYN.create(str(yunet), "", (256, 256))
    theirs = []
    for image in (Image.open(path) for path in paths):
        _, rows = peer.detect(np.asarray(image.resize((256, 256)))[..., ::-1].copy())
        theirs.append((rows[0, 4:14].reshape(5, 2) + 0.5) * image.width / 256)
    for name in "arcface", "ffhq":
        first, second = (
            geometry.apply(geometry.invert(FRAMINGS[name].affines(points, SIDE)), ours)
            for points in (ours, np.array(theirs))
        )
        apart = np.linalg.norm(first - second, axis=2).mean(1)
        print(f"{name}: median {np.median(apart):.1f} px, most {apart.max():.1f}, of {len(apart)}")


@app.command()
def given(wider: Path) -> None:
    """The labelled faces of 32 px and up, as `--boxes`, and cut out for `--detector none`."""
    with (wider / "boxes.csv").open() as file:
        rows = [
            (str((wider / name).absolute()), float(x1), float(y1), float(x2), float(y2))
            for name, x1, y1, x2, y2 in itertools.islice(csv.reader(file), 1, None)
            if float(y2) - float(y1) >= 32
        ]
    crops = [Image.open(row[0]).crop(row[1:]) for row in rows]
    with tempfile.TemporaryDirectory() as scratch:
        with (boxes := Path(scratch, "boxes.csv")).open("w") as file:
            csv.writer(file).writerows([("path", "x1", "y1", "x2", "y2"), *rows])
        for name, settings, inputs in (
            ("--boxes", Settings(boxes=boxes), sorted({row[0] for row in rows})),
            ("--detector none", Settings(detector="none"), crops),
            ("detected again", Settings(faces="largest"), crops),
        ):
            scores = np.array([face.score for face in Frontalizer(settings).faces(inputs)])
            print(f"{name}: {len(scores)} of {len(rows)}, {(scores > 0.5).sum()} scoring over 0.5")


if __name__ == "__main__":
    app()

"""What `evaluate` does not score: the detector and the manifest's columns, on validation data."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from ccfftool import Face, Frontalizer, Settings
from ccfftool.evaluation import metrics, protocols
from ccfftool.evaluation.judge import Judge
from ccfftool.media.decoding import decode
from ccfftool.ops.detections import iou
from ccfftool.ops.geometry import VIEW_LANDMARKS
from ccfftool.ops.kernels import ImageBatch
from ccfftool.stages.faces import FaceBatch

app = typer.Typer(add_completion=False)


def central_faces(paths: Iterable[Path]) -> dict[Path, Face]:
    paths = sorted(set(paths))
    results = Frontalizer(Settings(faces="central")).results(paths)
    return {path: r.faces[0] for path, r in zip(paths, results, strict=True) if r.faces}


@app.command()
def wider(photos: Path) -> None:
    """Faces of 32 px and up, at an overlap of 0.4. Finding any labelled face is correct."""
    labels = defaultdict(list)
    with (photos / "boxes.csv").open() as file:
        for name, *box in list(csv.reader(file))[1:]:
            labels[name].append([float(value) for value in box])
    wanted = sum(box[3] - box[1] >= 32 for boxes in labels.values() for box in boxes)
    rows = []
    for result in Frontalizer().results(photos):
        boxes, taken = np.array(labels[Path(result.source).name]).reshape(-1, 4), set()
        for face in sorted(result.faces, key=lambda face: -face.score):
            overlaps = np.append(iou(face.box, boxes), 0)
            best = int(overlaps.argmax())
            hit = overlaps[best] >= 0.4 and best not in taken
            rows.append((face.score, hit, hit and boxes[best, 3] - boxes[best, 1] >= 32))
            taken |= {best} if hit else set()
    _, hits, large = np.array(sorted(rows, reverse=True)).T
    precision, recall = hits.cumsum() / np.arange(1, len(hits) + 1), large.cumsum() / wanted
    print(f"by default: recall {recall[-1]:.1%} of {wanted}, precision {precision[-1]:.1%}")
    print(f"recall at 95% precision: {recall[precision >= 0.95].max(initial=0):.1%}")


@app.command()
def small(data: Path) -> None:
    """LFW's validation photos, each shrunk until its face is 32 px tall."""
    faces = central_faces(pair.first.path for pair in protocols.lfw(data / "lfw", [7])[0])
    factors = [32 / (face.box[3] - face.box[1]) for face in faces.values()]
    photos = (
        np.asarray(Image.open(path).resize((round(250 * factor),) * 2))
        for path, factor in zip(faces, factors, strict=True)
    )
    results = Frontalizer().results(photos)
    found = [
        any(iou(face.box * factor, seen.box) >= 0.4 for seen in result.faces)
        for face, factor, result in zip(faces.values(), factors, results, strict=True)
    ]
    print(f"found {np.mean(found):.1%} of {len(found)}")


@app.command()
def embeddings(data: Path) -> None:
    """The `embedding` column's accuracy and error rates, beside the view's and their sum's."""
    frontalizer, cfp = Frontalizer(), protocols.cfp(data / "cfp", protocols.CFP_VALIDATION, "FP")
    for name, folds in ("LFW", protocols.lfw(data / "lfw", protocols.LFW_VALIDATION)), ("CFP", cfp):
        faces = central_faces(sample.path for fold in folds for pair in fold for sample in pair[:2])
        columns: dict[Path, np.ndarray] = defaultdict(lambda: np.full((3, 256), np.nan))
        for path, face in faces.items():
            # The source goes first, because it decides whether the view is mirrored.
            (source,), (view,) = frontalizer.pipeline.embed(
                FaceBatch(ImageBatch([decode(path).pixels]), np.zeros(1), face.landmarks[None]),
                FaceBatch(ImageBatch([face.view]), np.zeros(1), VIEW_LANDMARKS[None]),
            ).vectors
            vectors = np.array([face.embedding, view, source + view])
            columns[path] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        scores = [
            np.array([np.vecdot(columns[a.path], columns[b.path]) for a, b, _ in fold])
            for fold in folds
        ]
        same = [np.array([pair.same for pair in fold]) for fold in folds]
        pooled, truth = np.concatenate(scores), np.concatenate(same)
        for k, kind in enumerate(("column", "view", "sum")):
            accuracy = metrics.accuracy([fold[:, k] for fold in scores], same)
            auc = metrics.auc(pooled[:, k], truth)
            print(f"{name}, {kind}: accuracy {accuracy:.2%}, AUC {auc:.2%}")
        own = pooled[:, 0]
        for cut in (0.2, 0.25, 0.3, 0.4, 0.5):
            wrong = (~(own[~truth] <= cut)).mean(), (~(own[truth] > cut)).mean()
            print(f"{name}, at {cut}: false matches {wrong[0]:.2%}, missed matches {wrong[1]:.2%}")


@app.command()
def identity(data: Path, judges: Path) -> None:
    """By quarter of `identity`: how often the judge matches a CFP profile's view to its frontal."""
    pairs = [
        pair
        for fold in protocols.cfp(data / "cfp", protocols.CFP_VALIDATION, "FP")
        for pair in fold
    ]
    faces = central_faces(sample.path for pair in pairs for sample in pair[:2])
    judge = Judge(str(judges / "edgeface"), str(judges / "yunet"), None)
    vectors = {path: judge([face.view])[1][0] for path, face in faces.items()}
    pairs = [pair for pair in pairs if pair.first.path in faces and pair.second.path in faces]
    scores = np.array([vectors[a.path] @ vectors[b.path] for a, b, _ in pairs])
    same = np.array([p.same for p in pairs])
    told = np.array([faces[p.second.path].identity for p in pairs])
    matched = (scores > metrics.best_threshold(scores, same))[same]
    for part in np.array_split(told[same].argsort(), 4):
        low, high = told[same][part[[0, -1]]]
        print(f"identity {low:.2f} to {high:.2f}: {matched[part].mean():.1%} matched")


@app.command()
def pose(data: Path) -> None:
    """The `yaw` and `pitch` columns against Pointing'04's file names, up to 30 degrees of pitch."""
    truth = {}
    for path in (data / "pointing").rglob("person*.jpg"):
        match = re.fullmatch(protocols.POINTING_NAME, path.stem)
        if match and int(match[1]) in protocols.POINTING_VALIDATION and abs(int(match[3])) <= 30:
            truth[path] = np.array([-int(match[4]), int(match[3])])
    faces = central_faces(truth)
    print(f"{len(faces)} of {len(truth)} found")
    for low, high in ((0, 45), (60, 90)):
        errors = [
            abs(truth[path] - (face.yaw, face.pitch))
            for path, face in faces.items()
            if low <= abs(truth[path][0]) <= high
        ]
        print(f"yaw {low} to {high}: mean yaw and pitch error {np.mean(errors, 0).round(1)}")


if __name__ == "__main__":
    app()

"""Scores the models on the validation splits, through the API. A missed face is a wrong answer."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from ccfftool import Face, Frontalizer, Settings, detection
from ccfftool.decoding import decode
from ccfftool.training import corpus

from .judges import Judges, accuracy

app = typer.Typer(add_completion=False)


def central_faces(paths: Iterable[Path], generator: str = "builtin") -> dict[Path, Face]:
    paths = sorted(set(paths))
    results = Frontalizer(Settings(faces="central", generator=generator)).results(paths)
    return {path: r.faces[0] for path, r in zip(paths, results, strict=True) if r.faces}


@app.command()
def london(
    photos: Path, models: Path, generator: str = "builtin", sheet: Path | None = None
) -> None:
    """PHOTOS has a folder per person, of files such as neutral_left_3quarter.jpg."""
    paths, judge = sorted(photos.glob("*/*.jpg")), Judges(models)
    faces = central_faces(paths, generator)
    print(f"{len(faces)} of {len(paths)} photos gave a view")
    people = sorted({path.parent for path in paths})
    gallery = np.array([judge(decode(person / "neutral_front.jpg").pixels)[1] for person in people])
    for kind in ("front", "3quarter", "profile"):
        chosen = [path for path in paths if path.stem.endswith(kind)]
        views = [faces[p].view if p in faces else np.zeros((128, 128, 3), np.uint8) for p in chosen]
        poses, vectors = map(np.array, zip(*map(judge, views), strict=True))
        owners, scores = [people.index(path.parent) for path in chosen], vectors @ gallery.T
        own = scores[range(len(chosen)), owners]
        print(
            f"{kind:9} n {len(chosen)}, yaw within 10: {(abs(poses[:, 0]) <= 10).mean():.1%}, "
            f"yaw and pitch within 10: {(abs(poses) <= 10).all(1).mean():.1%}, "
            f"rank 1 of {len(people)}: {(scores.max(1) == own).mean():.1%}, "
            f"cosine to own frontal: {np.nanmean(own):.3f}"
        )
    if sheet:
        picture = Image.new("RGB", (128 * 10, 128 * len(people)))
        for number, path in enumerate(paths):
            if path in faces:
                picture.paste(
                    Image.fromarray(faces[path].view), (number % 10 * 128, number // 10 * 128)
                )
        picture.save(sheet)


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
            overlaps = np.append(detection.overlap(face.box, boxes), 0)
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
    faces = central_faces(pair[0] for pair in corpus.lfw_pairs(data, 7))
    factors = [32 / (face.box[3] - face.box[1]) for face in faces.values()]
    photos = (
        np.asarray(Image.open(path).resize((round(250 * factor),) * 2))
        for path, factor in zip(faces, factors, strict=True)
    )
    results = Frontalizer().results(photos)
    found = [
        any(detection.overlap(face.box * factor, seen.box) >= 0.4 for seen in result.faces)
        for face, factor, result in zip(faces.values(), factors, results, strict=True)
    ]
    print(f"found {np.mean(found):.1%} of {len(found)}")


@app.command()
def pairs(data: Path, models: Path, generator: str = "builtin") -> None:
    """LFW and CFP frontal-profile. DATA is laid out as docs/training.md says."""
    judge = Judges(models)
    lfw = [list(corpus.lfw_pairs(data, fold)) for fold in corpus.LFW_VALIDATION_FOLDS]
    cfp = [list(corpus.cfp_pairs(data, fold)) for fold in corpus.CFP_VALIDATION_FOLDS]
    for name, folds in (("CFP", cfp), ("LFW", lfw)):
        paths = {path for fold in folds for pair in fold for path in pair[:2]}
        faces = central_faces(paths, generator)
        own = {path: face.embedding for path, face in faces.items()}
        before = {path: judge(decode(path).pixels)[1] for path in paths}
        turned = {pair[1] for fold in folds for pair in fold} if name == "CFP" else paths
        judged = {path: judge(faces[path].view) for path in turned if path in faces}
        after = {path: vector for path, (_, vector) in judged.items()}
        frontal = sum(abs(pose[0]) <= 10 for pose, _ in judged.values()) / len(turned)
        print(
            f"{name}: found {len(faces) / len(paths):.2%} of {len(paths)}; "
            f"built-in embedder {_verify(folds, own.get, own.get):.2%}; "
            f"judge on photos {_verify(folds, before.get, before.get):.2%}, "
            f"on views {_verify(folds, (before if name == 'CFP' else after).get, after.get):.2%}; "
            f"views within 10 degrees of yaw {frontal:.1%}"
        )


Lookup = Callable[[Path], np.ndarray | None]


def _verify(folds: list[list[corpus.Pair]], first: Lookup, second: Lookup) -> float:
    def score(a: np.ndarray | None, b: np.ndarray | None) -> float:
        return np.nan if a is None or b is None else float(a @ b)

    scores = [np.array([score(first(a), second(b)) for a, b, _ in fold]) for fold in folds]
    return accuracy(scores, [np.array([same for *_, same in fold]) for fold in folds])


@app.command()
def pose(data: Path) -> None:
    """The `yaw` and `pitch` columns against Pointing'04's file names, up to 30 degrees of pitch."""
    truth = {}
    for path in (data / "pointing").rglob("person*.jpg"):
        match = re.fullmatch(corpus.POINTING_NAME, path.stem)
        if match and int(match[1]) > corpus.POINTING_LAST_TRAINING and abs(int(match[3])) <= 30:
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

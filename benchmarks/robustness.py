"""How the detector and the embedder stand up to size, roll, darkness and poor copies."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFilter

from ccfftool import Face, Frontalizer, Settings
from ccfftool.evaluation import metrics, protocols

app = typer.Typer(add_completion=False)


def central(pictures: Iterable[Image.Image | Path]) -> list[Face | None]:
    results = Frontalizer(Settings(faces="central")).results(pictures)
    return [result.faces[0] if result.faces else None for result in results]


def resaved(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def strangers(data: Path, count: int) -> list[Image.Image]:
    """One photo each of some of LFW's validation people."""
    folds = protocols.lfw(data / "lfw", protocols.LFW_VALIDATION)
    people = {pair.first.path.parent: pair.first.path for fold in folds for pair in fold}
    return [Image.open(path).copy() for path in list(people.values())[:count]]


@app.command()
def sides(london: Path, step: int = 4) -> None:
    """London's validation photos, at every side from 64 to 700 px."""
    photos = [Image.open(path).copy() for path in sorted(london.rglob("*.jpg"))]
    wanted, frontalizer = range(64, 701, step), Frontalizer()
    missed = {}
    for side in wanted:
        results = frontalizer.results(photo.resize((side, side)) for photo in photos)
        missed[side] = sum(not result.faces for result in results)
    print(f"of {len(photos)}, missed at each side:", {k: n for k, n in missed.items() if n})


@app.command()
def roll(london: Path) -> None:
    """A face is upright if its `roll` is within 15 degrees of its own plus the photo's."""
    photos = [Image.open(path).copy() for path in sorted(london.rglob("*.jpg"))]
    level = central(photos)
    for angle in range(30, 360, 30):
        faces = central(p.rotate(-angle, Image.Resampling.BICUBIC, expand=True) for p in photos)
        errors = [
            (a.roll + angle - b.roll) % 360 for a, b in zip(level, faces, strict=True) if a and b
        ]
        upright = sum(min(error, 360 - error) < 15 for error in errors)
        print(f"{angle} degrees: {len(errors)} of {len(photos)} found, {upright} upright")


@app.command()
def copies(data: Path) -> None:
    """100 LFW photos, each against its own resized or re-saved copy."""
    photos = strangers(data, 100)
    originals = central(photos)
    for name, copied in {
        "at 70% of its size": (photo.resize((175, 175)) for photo in photos),
        "at 160%": (photo.resize((400, 400)) for photo in photos),
        "as a JPEG of quality 70": (resaved(photo, 70) for photo in photos),
    }.items():
        pairs = zip(originals, central(copied), strict=True)
        cosines = [a.embedding @ b.embedding if a and b else 0 for a, b in pairs]
        print(f"{name}: lowest cosine {min(cosines):.3f}, median {np.median(cosines):.3f}")


@app.command()
def dark(data: Path) -> None:
    """Every pair of 200 different people, in good light and at a tenth of the brightness."""
    photos = strangers(data, 200)
    for name, gain in ("good light", 1), ("a tenth", 0.1):
        faces = central(photo.point([round(v * gain) for v in range(256)] * 3) for photo in photos)
        vectors = [face.embedding for face in faces if face]
        cosines = [a @ b for a, b in combinations(vectors, 2)]
        high, highest = np.percentile(cosines, [99.9, 100])
        print(f"{name}: {len(vectors)} found, 99.9th percentile {high:.2f}, highest {highest:.2f}")


def degraded(path: Path, rng: np.random.Generator) -> Image.Image:
    """Half are left alone. The rest are blurred, shrunk, darkened or partly covered."""
    image, harm = Image.open(path).copy(), rng.random()
    match rng.integers(8):
        case 0:
            return image.filter(ImageFilter.GaussianBlur(1 + 5 * harm))
        case 1:
            return resaved(image.reduce(round(3 + 5 * harm)), 60).resize(image.size)
        case 2:
            return resaved(image.point([round(v * 0.2 ** (1 + harm)) for v in range(256)] * 3), 75)
        case 3:
            corner = rng.uniform(85, 135, 2)
            box = [*corner.tolist(), *(corner + 30 + 35 * harm).tolist()]
            ImageDraw.Draw(image).rectangle(box, tuple(rng.integers(256, size=3).tolist()))
    return image


@app.command()
def quality(data: Path) -> None:
    """Errors on degraded LFW pairs, before and after the lowest fifth of faces is dropped."""
    pairs = [p for fold in protocols.lfw(data / "lfw", protocols.LFW_VALIDATION) for p in fold]
    paths, rng = sorted({s.path for pair in pairs for s in pair[:2]}), np.random.default_rng(0)
    found = zip(paths, central(degraded(path, rng) for path in paths), strict=True)
    faces = {path: face for path, face in found if face}
    rated = {path: face.quality or 0 for path, face in faces.items()}
    pairs = [pair for pair in pairs if pair.first.path in faces and pair.second.path in faces]
    scores = np.array([faces[a.path].embedding @ faces[b.path].embedding for a, b, _ in pairs])
    same = np.array([pair.same for pair in pairs])
    wrong = (scores > metrics.best_threshold(scores, same)) != same
    least = np.percentile(list(rated.values()), 20)
    kept = np.array([min(rated[a.path], rated[b.path]) >= least for a, b, _ in pairs])
    print(f"{len(faces)} of {len(paths)} faces found; {wrong.sum()} errors in {len(pairs)} pairs")
    print(f"with quality of {least:.2f} or more: {wrong[kept].sum()} errors in {kept.sum()} pairs")


@app.command()
def groups(data: Path, threshold: float) -> None:
    """Errors among London's validation people, by the set's own labels."""
    with (data / "london/london_faces_info.csv").open() as file:
        labels = {
            int(r["face_id"]): (r["face_gender"], r["face_eth"]) for r in csv.DictReader(file)
        }
    everyone = {path: int(path.name[:3]) for path in sorted((data / "london").rglob("*.jpg"))}
    paths = [path for path, person in everyone.items() if person in protocols.LONDON_VALIDATION]
    faces = [(everyone[p], face) for p, face in zip(paths, central(paths), strict=True) if face]
    errors: dict[tuple[str, bool], list[bool]] = defaultdict(list)
    for (one, a), (other, b) in combinations(faces, 2):
        for label in set(labels[one]) & set(labels[other]):
            errors[label, one == other].append(
                (a.embedding @ b.embedding > threshold) != (one == other)
            )
    for (label, same), wrong in sorted(errors.items()):
        kind = "missed" if same else "false"
        print(f"{label}: {kind} matches {np.mean(wrong):.1%} of {len(wrong)} pairs")


@app.command()
def fairface(data: Path, threshold: float) -> None:
    """Faces found, and false matches within each of FairFace's labels, in its validation photos."""
    with (data / "fairface/fairface_label_val.csv").open() as file:
        rows = {data / "fairface/fair_face" / row["file"]: row for row in csv.DictReader(file)}
    paths, members = [path for path in rows if path.is_file()], defaultdict(list)
    for path, face in zip(paths, central(paths), strict=True):
        for label in rows[path]["gender"], rows[path]["race"]:
            members[label].append(face)
    for label, faces in sorted(members.items()):
        vectors = np.array([face.embedding for face in faces if face])
        cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
        found, wrong = len(vectors) / len(faces), (cosines > threshold).mean()
        print(f"{label}: {found:.1%} of {len(faces)} found, false matches {wrong:.1%}")


if __name__ == "__main__":
    app()

"""How well `people` groups validation people, and how it scales."""

import re
import resource
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import typer

from ccfftool import Frontalizer, Result, Settings, group_people, write_run
from ccfftool.evaluation import protocols
from ccfftool.files import EXAMPLES
from ccfftool.layout import MANIFEST, PEOPLE
from ccfftool.runs.manifest import Manifest, table_of

app = typer.Typer(add_completion=False)


def pairwise(persons: Sequence[int | None], names: Sequence[object]) -> str:
    """Precision and recall over pairs of faces. A face that is not placed is in no pair."""

    def pairs(keys: Sequence[object]) -> int:
        counts = np.unique(np.array(list(map(str, keys))), return_counts=True)[1]
        return int((counts * (counts - 1) // 2).sum())

    placed = [pair for pair in zip(persons, names, strict=True) if pair[0] is not None]
    right, claimed = pairs(placed), pairs([person for person, _ in placed])
    return f"precision {right / max(1, claimed):.1%}, recall {right / pairs(names):.1%}"


def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


@app.command()
def accuracy(data: Path, out: Path) -> None:
    """CFP's validation people, and then those with all of LFW's. OUT keeps the run."""
    cfp = (data / "cfp/cfp-dataset/Data").absolute()
    listed = (cfp / "list_name.txt").read_text().splitlines()
    in_cfp = {p: listed[n - 1] for n in range(301, 401) for p in cfp.glob(f"Images/*/{n}/*/*.jpg")}
    folds = protocols.lfw((data / "lfw").absolute(), protocols.LFW_VALIDATION)
    folders = {sample.path.parent for fold in folds for pair in fold for sample in pair[:2]}
    in_lfw = {path: folder.name for folder in folders for path in folder.glob("*.jpg")}
    frontalizer = Frontalizer(Settings(faces="central", generator="none"))
    out.mkdir(exist_ok=True)
    for title, photos in ("CFP", in_cfp), ("with LFW", in_cfp | in_lfw):
        (listing := out / "photos.txt").write_text("\n".join(map(str, sorted(photos))))
        write_run(frontalizer, listing, out / "run")
        done = group_people(out / "run")
        rows = pq.read_table(out / "run" / PEOPLE / "faces.parquet").to_pylist()
        found = {Path("/", row["source"]): row["person"] for row in rows}
        for part, paths in ("all", photos), ("CFP's faces", in_cfp):
            figures = pairwise([found.get(p) for p in paths], [_plain(photos[p]) for p in paths])
            print(f"{title}, {part}: {len(paths)} photos, {done.people} groups, {figures}")


@app.command()
def scale(count: int = 1_000_000) -> None:
    """Made-up embeddings, ten for each person on average. Their photos are not at hand."""
    frontalizer, rng = Frontalizer(), np.random.default_rng(0)
    (face,) = frontalizer.faces(EXAMPLES / "hopper.jpg")
    centres = rng.standard_normal((count // 10, len(face.embedding)), np.float32)
    truth = rng.integers(len(centres), size=count)
    with tempfile.TemporaryDirectory() as scratch:
        write_run(frontalizer, EXAMPLES / "hopper.jpg", run := Path(scratch))
        (manifest := Manifest(run / MANIFEST, "")).remove({"hopper.jpg"})
        for start in range(0, count, 4096):
            vectors = centres[truth[start : start + 4096]]
            vectors += 0.6 * rng.standard_normal(vectors.shape, np.float32)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            faces = [
                replace(face, source=f"{n}.jpg", embedding=v) for n, v in enumerate(vectors, start)
            ]
            results = [((0, 0), Result(each.source, (each,))) for each in faces]
            manifest.append([table_of(results, [f"faces/{f.source}" for f in faces])], {})
        del centres
        began = time.monotonic()
        group_people(run)
        seconds, peak = time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        persons = pq.read_table(run / PEOPLE / "faces.parquet")["person"].to_pylist()
    print(f"{seconds:.0f} s, {peak / 1e6:.2f} GB at most, {pairwise(persons, truth.tolist())}")


if __name__ == "__main__":
    app()

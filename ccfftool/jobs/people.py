"""`people`: groups a run's faces by person, and gives each person a portrait."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CcffError
from ..files import PathLike, atomic
from ..layout import GROUPED, PEOPLE
from ..runs import people_page, portraits, sources
from ..runs.locks import Shard, writing
from ..runs.manifest import Manifest, vectors_of
from ..runs.opening import read_run
from ..runs.people_page import Person
from ..stages.track import SHARP_HEIGHT

TABLE = "faces.parquet"
LEAST_QUALITY = 0.4  # poorer faces look like each other, whoever they are
# A lone face is a person of its own only if it is clear, nearly frontal and like no one else.
LONE_QUALITY, LONE_YAW, LONE_RIVAL = 0.6, 45, 0.25
UNRATED = 0.7  # the quality that is assumed where an earlier release gave none
HEADROOM = 0.4  # of a face's height: with less of the photo above it, the hair may be cut off
SHOWN, UNPLACED_SHOWN = 6, 48  # source faces: of each person, and of no one
_NAMING = ("source", "frame", "face")
_SCHEMA = pa.schema(
    {"source": pa.string(), "frame": pa.int64(), "face": pa.int32(), "person": pa.int32()}
)


@dataclass(frozen=True)
class Grouping:
    """A video's track counts as one face."""

    people: int
    placed: int
    unplaced: int
    page: Path


class _Sightings(NamedTuple):
    """Each is a photo's face, or a whole track."""

    of_row: np.ndarray  # for each face in the manifest, its sighting
    best_row: np.ndarray  # this and the rest have an entry for each sighting
    merit: np.ndarray  # of its best face, as a portrait
    quality: np.ndarray
    yaw: np.ndarray


def group_people(folder: PathLike) -> Grouping:
    """Write `people/` in a run folder, in place of any earlier one. See docs/people.md."""
    record, manifest = read_run(folder := Path(folder))
    out = folder / PEOPLE
    try:
        with writing(folder, Shard()):
            _claim(out)
            sightings = _sightings(manifest)
            persons, typical = _persons(manifest, sightings)
            chosen = _chosen(sightings, persons, typical)
            unplaced = np.flatnonzero(persons < 0)
            strays = unplaced[np.argsort(-sightings.merit[unplaced])[:UNPLACED_SHOWN]]
            rows = _rows(manifest, sightings.best_row[np.concatenate([*chosen, strays])])

            def rows_of(numbers: np.ndarray) -> list[dict[str, Any]]:
                return [rows[row] for row in sightings.best_row[numbers].tolist()]

            counts = np.bincount(persons[persons >= 0]).tolist()
            people = [Person(n, counts[n], rows_of(shown)) for n, shown in enumerate(chosen)]
            no_one = Person(None, len(unplaced), rows_of(strays))
            people_page.clear(out)
            _write_table(out / TABLE, manifest, persons[sightings.of_row])
            portraits.write(out, record, [*people, no_one])
            page = people_page.write(out, people, no_one)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror or error}") from error
    return Grouping(len(people), sum(counts), len(unplaced), page)


def _claim(out: Path) -> None:
    if not (out / GROUPED).exists() and out.exists() and (out.is_file() or any(out.iterdir())):
        raise CcffError(f"{out} exists, and ccfftool did not write it. Move it out of the way.")
    out.mkdir(exist_ok=True)
    (out / GROUPED).touch()


def _faces(manifest: Manifest, *columns: str) -> Iterator[tuple[slice, pa.Table]]:
    """Each part's faces, with their places among all of the run's."""
    start = 0
    for table in manifest.tables("output", *columns):
        if len(faces := table.filter(table["output"].is_valid())):
            yield slice(start, start := start + len(faces)), faces


def _sightings(manifest: Manifest) -> _Sightings:
    tracks: dict[tuple[str, int], int] = {}  # each with its first row
    firsts, measures = [np.zeros(0, int)], [np.zeros((3, 0), np.float32)]
    columns = ("source", "track", "box", "yaw", "pitch", "invented", "quality")
    for part, faces in _faces(manifest, *columns):
        keys = zip(faces["source"].to_pylist(), faces["track"].to_pylist(), strict=True)
        numbered = enumerate(keys, part.start)
        firsts.append(
            np.array([n if k[1] is None else tracks.setdefault(k, n) for n, k in numbered])
        )
        quality = faces["quality"].fill_null(UNRATED).to_numpy()
        measures.append(np.stack([_merit(faces, quality), quality, faces["yaw"].to_numpy()]))
    of_row = np.unique(np.concatenate(firsts), return_inverse=True)[1]
    merit, quality, yaw = np.concatenate(measures, 1)
    order = np.lexsort([-merit, of_row])
    best = order[np.unique(of_row[order], return_index=True)[1]]
    return _Sightings(of_row, best, merit[best], quality[best], yaw[best])


def _merit(faces: pa.Table, quality: np.ndarray) -> np.ndarray:
    """Clear, large, whole and facing the camera. One that need not be turned counts far more."""
    boxes = faces["box"].combine_chunks().flatten().to_numpy().reshape(-1, 4)
    heights = boxes[:, 3] - boxes[:, 1]
    size = np.minimum(1, heights / (1.5 * SHARP_HEIGHT))
    headroom = np.interp(boxes[:, 1] / heights.clip(1), (0, HEADROOM), (0.5, 1))
    yaw, pitch = abs(faces["yaw"].to_numpy()), faces["pitch"].to_numpy()
    facing = np.exp(-((np.hypot(yaw, pitch) / 60) ** 2)) * np.where(
        yaw > portraits.MOST_YAW, 0.3, 1
    )
    whole = 1 - faces["invented"].fill_null(0).to_numpy()
    return (quality**2 * np.sqrt(size) * facing * whole * headroom).astype(np.float32)


def _persons(manifest: Manifest, sightings: _Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Each sighting's person or -1, with the most seen first. Then its cosine to that person."""
    from ..stages.group import grouped  # faiss is slow to import

    clear = np.flatnonzero(sightings.quality >= LEAST_QUALITY)
    persons, typical = np.full(len(sightings.merit), -1), np.zeros(len(sightings.merit))
    if not len(clear):
        return persons, typical
    slots = persons.copy()
    slots[clear] = np.arange(len(clear))
    vectors = _vectors(manifest, slots[sightings.of_row])
    known = np.einsum("nd,nd->n", vectors, vectors) > 0
    groups = grouped(vectors, sightings.yaw[clear])
    sizes = np.bincount(groups.numbers, minlength=len(clear))
    distinct = (sightings.quality[clear] >= LONE_QUALITY) & (abs(sightings.yaw[clear]) <= LONE_YAW)
    placed = (sizes[groups.numbers] > 1) | (distinct & known & (groups.rivals < LONE_RIVAL))
    kept = np.unique(groups.numbers[placed])
    ranks = np.full(len(clear), -1)
    ranks[kept[np.argsort(-sizes[kept], kind="stable")]] = np.arange(len(kept))
    persons[clear] = ranks[groups.numbers]
    for part, faces in _faces(manifest, "embedding"):
        own = sightings.of_row[part]
        best = (sightings.best_row[own] == np.arange(part.start, part.stop)) & (slots[own] >= 0)
        means = vectors[groups.numbers[slots[own[best]]]]
        typical[own[best]] = np.vecdot(vectors_of(faces)[best], means)
    return persons, typical


def _vectors(manifest: Manifest, slots: np.ndarray) -> np.ndarray:
    """The unit mean of the faces in each slot. A face whose slot is -1 is left out."""
    sums = np.zeros((0, 0), np.float32)
    for part, faces in _faces(manifest, "embedding", "quality"):
        vectors, wanted = vectors_of(faces), slots[part] >= 0
        if not sums.size:
            sums = np.zeros((slots.max() + 1, vectors.shape[1]), np.float32)
        weights = faces["quality"].fill_null(UNRATED).to_numpy()[:, None] ** 2
        np.add.at(sums, slots[part][wanted], (vectors * weights)[wanted])
    sums /= np.sqrt(np.einsum("nd,nd->n", sums, sums))[:, None].clip(1e-9)
    return sums


def _chosen(sightings: _Sightings, persons: np.ndarray, typical: np.ndarray) -> list[np.ndarray]:
    """Each person's sightings to show: the portrait's, then from the most typical to the least."""
    order = np.lexsort([-typical, persons])
    order = order[persons[order] >= 0]
    chosen = []
    for own in np.split(order, np.cumsum(np.bincount(persons[order])))[:-1]:
        best = (sightings.merit[own] * typical[own]).argmax()
        rest = np.delete(own, best)
        spread = np.linspace(len(rest) - 1, 0, min(len(rest), SHOWN - 1)).round().astype(int)
        chosen.append(np.append(own[best], rest[spread[::-1]]))
    return chosen


def _rows(manifest: Manifest, numbers: np.ndarray) -> dict[int, dict[str, Any]]:
    rows, numbers = dict[int, dict[str, Any]](), np.sort(numbers)
    for part, faces in _faces(manifest, *sources.COLUMNS, "yaw"):
        own = numbers[slice(*numbers.searchsorted([part.start, part.stop]))]
        rows |= dict(zip(own.tolist(), faces.take(own - part.start).to_pylist(), strict=True))
    return rows


def _write_table(path: Path, manifest: Manifest, persons: np.ndarray) -> None:
    with atomic(path) as draft, draft.open("wb") as file, pq.ParquetWriter(file, _SCHEMA) as writer:
        for part, faces in _faces(manifest, *_NAMING):
            column = pa.array(persons[part], pa.int32(), mask=persons[part] < 0)
            writer.write_table(faces.select(_NAMING).append_column("person", column))

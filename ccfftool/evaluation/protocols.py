"""Reads each public set's protocol from that set's own layout."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import CcffError
from ..media.inputs import PHOTOS, Walker
from . import multipie

LFW_VALIDATION, CFP_VALIDATION, POINTING_VALIDATION = (7, 8, 9, 10), (7, 8), (13, 14, 15)
LONDON_VALIDATION = (4, 11, 19, 27, 36, 44, 67, 86, 97, 105, 117, 124, 131, 139, 173)
POINTING_NAME = r"person(\d\d)(\d)\d\d([+-]\d+)([+-]\d+)"  # person, series, pitch, yaw
_LONDON_TURNS = {"front": 0, "3quarter": 45, "profile": 90}


class Sample(NamedTuple):
    path: Path
    box: tuple[float, ...] = ()  # x, y, width and height; with none, the central face is meant


class Pair(NamedTuple):
    first: Sample
    second: Sample
    same: bool


class Probe(NamedTuple):
    sample: Sample
    person: str
    groups: tuple[str, ...]  # the rows of the table that it counts in


class Search(NamedTuple):
    gallery: dict[str, Sample]  # a frontal photo of each person
    probes: list[Probe]


class IjbTemplate(NamedTuple):
    person: str
    media: list[list[Sample]]  # a photo, or the frames of one video


class Split(NamedTuple):
    comparisons: list[tuple[IjbTemplate, IjbTemplate]]
    gallery: list[IjbTemplate]
    probes: list[IjbTemplate]


def _photos(root: Path) -> list[Path]:
    return [
        Path(item.content)
        for item in Walker(PHOTOS).given("", root)
        if isinstance(item.content, str)
    ]


def _only(root: Path, name: str) -> Path:
    if not (found := sorted(root.rglob(name), key=lambda path: len(path.parts))):
        raise CcffError(f"{root} has no {name}")
    return found[0]


def _lines(path: Path) -> list[str]:
    return [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _finder(root: Path, key: Callable[[Path], object]) -> Callable[[str], Path]:
    """Copies of a set differ in the folders above its photos."""
    known = {key(path): path for path in _photos(root)}

    def find(name: str) -> Path:
        if (wanted := key(Path(name))) not in known:
            raise CcffError(f"{root} lacks the photo {name}")
        return known[wanted]

    return find


def lfw(root: Path, folds: Iterable[int]) -> list[list[Pair]]:
    header, *lines = _lines(_only(root, "pairs.txt"))
    count, half = map(int, header.split())
    find = _finder(root, lambda path: path.stem)

    def pair(line: str) -> Pair:
        words = line.split()
        if same := len(words) == 3:
            words.insert(2, words[0])
        a, b = (Sample(find(f"{name}_{int(n):04}.jpg")) for name, n in (words[:2], words[2:]))
        return Pair(a, b, same)

    if max(folds := list(folds)) > count:
        raise CcffError(f"{root} has {count} folds")
    return [list(map(pair, lines[(fold - 1) * 2 * half : fold * 2 * half])) for fold in folds]


def cfp(root: Path, folds: Iterable[int], protocol: str) -> list[list[Pair]]:
    """`protocol` is FF, frontal against frontal, or FP, frontal against profile."""
    folder = _only(root, "Pair_list_F.txt").parent
    find = _finder(root, lambda path: path.parts[-3:])
    first, second = (
        dict(map(str.split, _lines(folder / f"Pair_list_{kind}.txt"))) for kind in protocol
    )
    return [
        [
            Pair(Sample(find(first[a.strip()])), Sample(find(second[b.strip()])), kind == "same")
            for kind in ("same", "diff")
            for a, b in csv.reader(_lines(folder / f"Split/{protocol}/{fold:02}/{kind}.txt"))
        ]
        for fold in folds
    ]


def ijba(root: Path, splits: Iterable[int]) -> list[Split]:
    # Its lists do not always give a photo's extension as the file has it.
    find = _finder(root, lambda path: (path.parent.name, path.stem))

    def templates(name: str) -> dict[str, IjbTemplate]:
        media: dict[tuple[str, str], dict[str, list[Sample]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for row in csv.DictReader(_lines(_only(root, name))):
            box = tuple(float(row[f"FACE_{key}"]) for key in ("X", "Y", "WIDTH", "HEIGHT"))
            media[row["TEMPLATE_ID"], row["SUBJECT_ID"]][row["MEDIA_ID"]].append(
                Sample(find(row["FILE"]), box)
            )
        return {
            key: IjbTemplate(person, list(own.values())) for (key, person), own in media.items()
        }

    def split(n: int) -> Split:
        known = templates(f"verify_metadata_{n}.csv")
        listed = csv.reader(_lines(_only(root, f"verify_comparisons_{n}.csv")))
        gallery, probes = (
            list(templates(f"search_{kind}_{n}.csv").values()) for kind in ("gallery", "probe")
        )
        return Split([(known[a.strip()], known[b.strip()]) for a, b in listed], gallery, probes)

    return list(map(split, splits))


class _Shot(NamedTuple):
    path: Path
    person: int
    turn: int
    enrols: bool  # whether it may be the person's gallery photo


def _search(
    name: str, shots: Iterable[_Shot], people: Collection[int] | None, about: dict[int, list[str]]
) -> Search:
    """Everyone is in the gallery, and `people` are the probes."""
    search = Search({}, [])
    for path, number, turn, enrols in sorted(
        shots, key=lambda shot: (not shot.enrols, shot.turn, shot.path.name)
    ):
        person = f"{name} {number}"
        if enrols and person not in search.gallery:
            search.gallery[person] = Sample(path)
        elif person in search.gallery and (people is None or number in people):
            groups = f"at {turn} degrees", *(about.get(number, ()) if turn else ())
            search.probes.append(Probe(Sample(path), person, groups))
    return search


def london(root: Path, people: Collection[int] | None) -> Search:
    """As published, neutral_front/004_03.jpg, or by person, 004/neutral_front.jpg."""

    def shots() -> Iterator[_Shot]:
        for path in _photos(root):
            words = f"{path.parent.name} {path.stem}"
            person = re.search(r"\b\d{3}(?!\d)", words)
            view = re.search(r"(neutral|smiling)_(?:\w+_)?(front|3quarter|profile)", words)
            if person and view:
                yield _Shot(
                    path, int(person[0]), _LONDON_TURNS[view[2]], view[0] == "neutral_front"
                )

    about = {
        int(row["face_id"]): [f"turned, {row[key]}" for key in ("face_gender", "face_eth")]
        for table in root.rglob("london_faces_info.csv")
        for row in csv.DictReader(_lines(table))
    }
    return _search("london", shots(), people, about)


def pointing(root: Path, people: Collection[int] | None) -> Search:
    """Level heads only."""
    matches = [(path, re.fullmatch(POINTING_NAME, path.stem)) for path in _photos(root)]
    shots = [
        _Shot(p, int(m[1]), abs(int(m[4])), not int(m[4]))
        for p, m in matches
        if m and not int(m[3])
    ]
    return _search("pointing", shots, people, {})


def multi_pie(root: Path, people: Collection[int] | None) -> Search:
    """The neutral recording of the people after the first 200, enrolled under light 07."""
    shots = [
        _Shot(path, shot.person, shot.turn, not shot.turn and shot.light == 7)
        for path in _photos(root)
        if (shot := multipie.parse(path.stem)) and shot.turn is not None
        if shot.person > multipie.LAST_TRAINING and shot.recording == 1
    ]
    return _search("multipie", shots, people, {})

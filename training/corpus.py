"""The public photo sets behind the built-in models, and their splits. See docs/training.md."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ccfftool.errors import CcffError

LONDON_VALIDATION = frozenset(
    f"{n:03}" for n in (4, 11, 19, 27, 36, 44, 67, 86, 97, 105, 117, 124, 131, 139, 173)
)
CFP_LAST_TRAINING, POINTING_LAST_TRAINING = 300, 12
LFW_FOLD, LFW_VALIDATION_FOLDS, CFP_VALIDATION_FOLDS = 600, (7, 8, 9, 10), (7, 8)
POINTING_NAME = r"person(\d\d)(\d)\d\d([+-]\d+)([+-]\d+)"  # person, series, pitch, yaw
FIRST_OBJECT = "n02666196"  # ImageNet's classes before this one are animals
SCENES = ("street", "bsds", "imagenet", "animals")  # whole scenes; the other sets are portraits

Pair = tuple[Path, Path, bool]  # two photos, and whether they show the same person


@dataclass(frozen=True)
class Entry:
    path: Path
    collection: str
    person: str = ""
    sitting: str = ""  # photos of one sitting differ only in pose
    fiducials: Path | None = None  # CFP's 30 landmarks


def _photos(folder: Path) -> list[Path]:
    found = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise CcffError(f"no photos in {folder}")
    return found


def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def lfw_pairs(root: Path, fold: int) -> Iterator[Pair]:
    lines = (root / "lfw/data/pairs.txt").read_text().splitlines()[1:]
    for line in lines[(fold - 1) * LFW_FOLD : fold * LFW_FOLD]:
        words = line.split()
        same = len(words) == 3
        if same:
            words.insert(2, words[0])
        a, b = (root / f"lfw/lfw/{n}/{n}_{int(k):04}.jpg" for n, k in (words[:2], words[2:]))
        yield a, b, same


def cfp_pairs(root: Path, fold: int) -> Iterator[Pair]:
    """The frontal-profile protocol: a frontal photo, then a profile."""
    cfp = root / "cfp/cfp-dataset"
    by_name = {path.parts[-3:]: path for path in _photos(cfp / "Data/Images")}
    frontal, profile = (
        [by_name[Path(line.split()[1]).parts[-3:]] for line in listing.read_text().splitlines()]
        for listing in (cfp / "Protocol/Pair_list_F.txt", cfp / "Protocol/Pair_list_P.txt")
    )
    for kind in ("same", "diff"):
        for line in (cfp / f"Protocol/Split/FP/{fold:02}/{kind}.txt").read_text().split():
            a, b = map(int, line.split(","))
            yield frontal[a - 1], profile[b - 1], kind == "same"


def training_photos(root: Path) -> Iterator[Entry]:
    """Every photo that may enter a loss. People held out of CFP or LFW are left out of both."""
    cfp = root / "cfp/cfp-dataset/Data"
    names = [_plain(name) for name in (cfp / "list_name.txt").read_text().splitlines()]
    held_out = set(names[CFP_LAST_TRAINING:])
    for fold in LFW_VALIDATION_FOLDS:
        held_out |= {_plain(p.parent.name) for a, b, _ in lfw_pairs(root, fold) for p in (a, b)}

    for path in _photos(cfp / "Images"):
        number, view = path.parts[-3:-1]
        if (name := names[int(number) - 1]) not in held_out:
            fiducials = cfp / "Fiducials" / number / view / f"{path.stem}.txt"
            yield Entry(path, f"cfp-{view}", name, fiducials=fiducials)
    for path in _photos(root / "lfw/lfw"):
        if (name := _plain(path.parent.name)) not in held_out:
            yield Entry(path, "lfw", name)
    for path in _photos(root / "london"):
        if (number := path.name[:3]) not in LONDON_VALIDATION:
            expression, view = path.parent.name.split("_", 1)
            collection = "london-" + view.split("_")[-1]
            yield Entry(path, collection, f"london{number}", f"london{number}{expression}")
    for path in _photos(root / "pointing"):
        match = re.fullmatch(POINTING_NAME, path.stem)
        # Past 30 degrees of pitch, too little of the face shows to be of use.
        if match and int(match[1]) <= POINTING_LAST_TRAINING and abs(int(match[3])) <= 30:
            yaw, level = abs(int(match[4])), int(match[3]) == 0
            view = "profile" if yaw > 45 else "front" if yaw == 0 and level else "turned"
            person = f"pointing{match[1]}"
            yield Entry(path, f"pointing-{view}", person, person + match[2])
    for path in _photos(root / "imagenet"):
        yield Entry(path, "animals" if path.name < FIRST_OBJECT else "imagenet")
    for collection in ("celeba", "aflw", "street", "bsds"):
        for path in _photos(root / collection):
            yield Entry(path, collection)

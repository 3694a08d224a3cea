"""The public photo sets behind the built-in models, and their splits. See docs/training.md."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ccfftool.errors import CcffError
from ccfftool.evaluation.protocols import LFW_VALIDATION, LONDON_VALIDATION, POINTING_NAME, lfw

CFP_LAST_TRAINING, POINTING_LAST_TRAINING = 300, 12
FIRST_OBJECT = "n02666196"  # ImageNet's classes before this one are animals
SCENES = ("street", "bsds", "imagenet", "animals")  # whole scenes; the other sets are portraits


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


def training_photos(root: Path) -> Iterator[Entry]:
    """Every photo that may enter a loss. People held out of CFP or LFW are left out of both."""
    cfp = root / "cfp/cfp-dataset/Data"
    names = [_plain(name) for name in (cfp / "list_name.txt").read_text().splitlines()]
    held_out = set(names[CFP_LAST_TRAINING:])
    for fold in lfw(root / "lfw", LFW_VALIDATION):
        held_out |= {_plain(sample.path.parent.name) for pair in fold for sample in pair[:2]}

    for path in _photos(cfp / "Images"):
        number, view = path.parts[-3:-1]
        if (name := names[int(number) - 1]) not in held_out:
            fiducials = cfp / "Fiducials" / number / view / f"{path.stem}.txt"
            yield Entry(path, f"cfp-{view}", name, fiducials=fiducials)
    for path in _photos(root / "lfw/lfw"):
        if (name := _plain(path.parent.name)) not in held_out:
            yield Entry(path, "lfw", name)
    for path in _photos(root / "london"):
        if int(number := path.name[:3]) not in LONDON_VALIDATION:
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

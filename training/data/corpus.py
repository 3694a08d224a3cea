"""The public photo sets behind the built-in models, and their splits. See docs/training.md."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ccfftool.errors import CcffError
from ccfftool.evaluation import protocols
from ccfftool.evaluation.protocols import LFW_VALIDATION, LONDON_VALIDATION, POINTING_NAME, lfw

CFP_LAST_TRAINING, POINTING_LAST_TRAINING = 300, 12
FIRST_OBJECT = "n02666196"  # ImageNet's classes before this one are animals
# Whole scenes. The other sets are portraits.
SCENES = ("street", "bsds", "imagenet", "animals", "webfaces", "flickr8k")
# These show well-known people without their names, so any photo may be of a validation person.
UNNAMED = ("celeba", "celeba256", "celeba-people", "aflw", "webfaces")
MOST_PER_GROUP = 300  # of the generated portraits of one sex and ethnicity: 77% are labelled white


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
    for collection in ("celeba", "aflw", "street", "bsds", "webfaces", "flickr8k"):
        for path in _photos(root / collection):
            yield Entry(path, collection)
    for path in _photos(root / "fairface/fair_face/train"):
        yield Entry(path, "fairface")
    for path in _photos(root / "celeba256"):
        if not path.stem.endswith("0"):
            yield Entry(path, "celeba256")
    for path in _photos(root / "celeba-people"):
        yield Entry(path, "celeba-people", path.parent.name)
    for group in sorted((root / "generated/images").glob("*/*/")):
        for path in _photos(group)[:MOST_PER_GROUP]:
            yield Entry(path, "synthetic")
    for path in (*_photos(root / "tpdne"), *sorted((root / "faker").glob("*/512/*.jpg"))):
        yield Entry(path, "synthetic")


def validation_portraits(root: Path) -> list[Path]:
    """A photo of each of LFW's validation people, and three frontal ones of each of CFP's."""
    folds = lfw(root / "lfw", LFW_VALIDATION)
    people = {sample.path.parent: sample.path for fold in folds for p in fold for sample in p[:2]}
    folds = protocols.cfp(root / "cfp", protocols.CFP_VALIDATION, "FP")
    folders = {pair.first.path.parent for fold in folds for pair in fold}
    return [*people.values(), *(path for one in sorted(folders) for path in _photos(one)[:3])]

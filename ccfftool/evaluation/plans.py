"""For each protocol by name: the samples that it needs, and how they are scored."""

import csv
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..errors import CcffError
from . import protocols
from .protocols import Sample
from .scoring import Row, Scorer

# The folds, or the people, that the built-in models were not trained on. None is all.
HELD_OUT: dict[str, Sequence[int] | None] = {
    "lfw": protocols.LFW_VALIDATION,
    "cfp": protocols.CFP_VALIDATION,
    "ijba": None,
    "multipie": None,
    "london": protocols.LONDON_VALIDATION,
    "pointing": protocols.POINTING_VALIDATION,
}
_SEARCHES = {
    "multipie": protocols.multi_pie,
    "london": protocols.london,
    "pointing": protocols.pointing,
}


class Plan(NamedTuple):
    untouched: Iterable[Sample]
    turned: Iterable[Sample]  # those whose pose and quality are reported
    score: Callable[[Scorer], Iterable[Row]]


def plan(name: str, root: Path, folds: Sequence[int] | None, distractors: Sequence[Path]) -> Plan:
    for folder in (root, *distractors):
        if not folder.is_dir():
            raise CcffError(f"no such folder: {folder}")
    try:
        if name in _SEARCHES:
            return _search(name, root, folds, distractors)
        if distractors:
            raise CcffError(f"--distractors is for {', '.join(_SEARCHES)}")
        return {"lfw": _lfw, "cfp": _cfp, "ijba": _ijba}[name](root, folds or range(1, 11))
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise CcffError(f"cannot read {name}'s protocol in {root}: {error!r}") from error


def _lfw(root: Path, numbers: Sequence[int]) -> Plan:
    folds = protocols.lfw(root, numbers)
    samples = [sample for pair in chain(*folds) for sample in pair[:2]]
    return Plan((), samples, lambda scorer: scorer.verification("LFW", folds, both=True))


def _cfp(root: Path, numbers: Sequence[int]) -> Plan:
    frontal, profile = (protocols.cfp(root, numbers, kind) for kind in ("FF", "FP"))
    return Plan(
        [sample for pair in chain(*frontal, *profile) for sample in pair[:2]],
        [pair.second for pair in chain(*profile)],
        lambda scorer: chain(
            scorer.verification("frontal-frontal", frontal, both=True),
            scorer.verification("frontal-profile", profile, both=False),
        ),
    )


def _ijba(root: Path, numbers: Sequence[int]) -> Plan:
    splits = protocols.ijba(root, numbers)
    templates = {
        id(t): t for split in splits for t in chain(*split.comparisons, split.gallery, split.probes)
    }
    samples = [sample for template in templates.values() for sample in chain(*template.media)]
    return Plan((), samples, lambda scorer: scorer.templates(splits))


def _search(
    name: str, root: Path, people: Sequence[int] | None, distractors: Sequence[Path]
) -> Plan:
    search = _SEARCHES[name](root, people)
    if not search.probes:
        raise CcffError(f"{root} has no photos of those people in {name}'s layout")
    for folder in distractors:
        if not (
            more := {
                k: v for read in _SEARCHES.values() for k, v in read(folder, ()).gallery.items()
            }
        ):
            raise CcffError(f"{folder} is in none of the layouts {', '.join(_SEARCHES)}")
        search = search._replace(gallery=more | search.gallery)
    return Plan(
        search.gallery.values(),
        [probe.sample for probe in search.probes],
        lambda scorer: scorer.search(search),
    )

"""Turns a protocol and its observations into rows of figures, without and with frontalization."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from . import metrics
from .observation import Observation
from .protocols import IjbTemplate, Pair, Sample, Search, Split

FRONTAL, TURNED = 10, 15  # degrees of yaw: at most, and at least
KID_LEAST, KID_MOST = 10, 500
SOURCE, VIEW = 0, 1


class Row(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    without: float | None
    frontalized: float | None
    percent: bool = True


class Scorer:
    def __init__(self, seen: dict[Sample, Observation]) -> None:
        self._seen = seen
        self._missed = np.full(max((len(o.vectors[0]) for o in seen.values()), default=1), np.nan)

    def _vectors(self, samples: Sequence[Sample], which: int) -> np.ndarray:
        return np.array(
            [self._seen[s].vectors[which] if s in self._seen else self._missed for s in samples]
        )

    def verification(self, name: str, folds: list[list[Pair]], both: bool) -> Iterator[Row]:
        """Unless `both`, the first of each pair is left as it is."""
        same = [np.array([pair.same for pair in fold]) for fold in folds]

        def scores(which: int) -> list[np.ndarray]:
            return [
                np.vecdot(
                    self._vectors([p.first for p in fold], which * both),
                    self._vectors([p.second for p in fold], which),
                )
                for fold in folds
            ]

        pairs, (before, after) = sum(map(len, folds)), (scores(SOURCE), scores(VIEW))
        yield Row(
            f"{name} accuracy", pairs, metrics.accuracy(before, same), metrics.accuracy(after, same)
        )
        areas = [float(np.mean(list(map(metrics.auc, each, same)))) for each in (before, after)]
        yield Row(f"{name} AUC", pairs, areas[0], areas[1])
        fused = [(photos + views) / 2 for photos, views in zip(before, after, strict=True)]
        yield Row(f"{name} accuracy, fused", pairs, None, metrics.accuracy(fused, same))

    def search(self, search: Search) -> Iterator[Row]:
        """The gallery is left as it is."""
        people, probes = list(search.gallery), [probe.sample for probe in search.probes]
        gallery = self._vectors(list(search.gallery.values()), SOURCE)
        image_index = np.array([people.index(probe.person) for probe in search.probes])
        hits = [
            metrics.within_rank(self._vectors(probes, which) @ gallery.T, image_index, 1)
            for which in (SOURCE, VIEW)
        ]
        groups = defaultdict(list)
        for number, probe in enumerate(search.probes):
            for group in probe.groups:
                groups[group].append(number)
        for group, members in sorted(
            groups.items(), key=lambda item: (item[0].startswith("turned") and item[0]) or ""
        ):
            yield Row(
                f"rank 1 of {len(people)}, {group}",
                len(members),
                hits[0][members].mean(),
                hits[1][members].mean(),
            )
            yield self._frontal(
                f"  within {FRONTAL} degrees of frontal", [probes[n] for n in members]
            )

    def templates(self, splits: list[Split]) -> Iterator[Row]:
        """A template is the mean of its media's means. It is missed only if all its faces are."""

        def figures(split: Split, which: int) -> list[float]:
            pooled: dict[int, np.ndarray] = {}

            def vectors(templates: Sequence[IjbTemplate]) -> np.ndarray:
                for template in templates:
                    if id(template) not in pooled:
                        media = [
                            self._pooled(self._vectors(frames, which)) for frames in template.media
                        ]
                        pooled[id(template)] = self._pooled(np.array(media))
                return np.array([pooled[id(template)] for template in templates])

            scores = np.vecdot(*map(vectors, zip(*split.comparisons, strict=True)))
            same = np.array([a.person == b.person for a, b in split.comparisons])
            people = [template.person for template in split.gallery]
            mated = [probe for probe in split.probes if probe.person in people]
            table = vectors(mated) @ vectors(split.gallery).T
            image_index = np.array([people.index(probe.person) for probe in mated])
            rates = [metrics.tar_at(scores, same, far) for far in (0.01, 0.001)]
            return rates + [metrics.within_rank(table, image_index, rank).mean() for rank in (1, 5)]

        before, after = (
            np.mean([figures(split, which) for split in splits], 0) for which in (SOURCE, VIEW)
        )
        counts = [sum(len(s.comparisons) for s in splits)] * 2 + [
            sum(len(s.probes) for s in splits)
        ] * 2
        yield from map(
            Row, ("TAR at FAR 0.01", "TAR at FAR 0.001", "rank 1", "rank 5"), counts, before, after
        )

    def quality(
        self,
        everyone: Sequence[Sample],
        turned: Sequence[Sample],
        features: Callable[[Sequence[np.ndarray]], np.ndarray] | None,
    ) -> Iterator[Row]:
        """`turned` are the samples whose views the protocol uses."""
        seen = [self._seen[sample] for sample in turned if sample in self._seen]
        found = len(self._seen) / len(everyone)
        yield Row("faces found", len(everyone), found, found)
        yield self._frontal(f"within {FRONTAL} degrees of frontal", turned)
        shift = float(np.mean([each.skin_shift for each in seen])) if seen else None
        yield Row("skin-colour shift, delta E", len(seen), None, shift, False)
        real = [
            o.pictures[SOURCE] for o in self._seen.values() if o.pictures and abs(o.turn) < FRONTAL
        ]
        others = [o.pictures for o in seen if o.pictures and abs(o.turn) >= TURNED][:KID_MOST]
        distances: list[float | None] = [None, None]
        if features and min(len(real), len(others)) >= KID_LEAST:
            wanted = features(real[:KID_MOST])
            distances = [metrics.kid(features(each), wanted) for each in zip(*others, strict=True)]
        yield Row(
            "KID of turned faces to frontal photos", len(others), distances[0], distances[1], False
        )

    def sheet(self, turned: Sequence[Sample]) -> Image.Image:
        """Source and view, for up to ten faces at random in each band of yaw."""
        bands = defaultdict(list)
        for number in np.random.default_rng(0).permutation(len(turned)):
            if (seen := self._seen.get(turned[number])) and seen.pictures:
                bands[min(int(abs(seen.turn) // 15), 5)].append(
                    (seen.turn, np.hstack(seen.pictures))
                )
        rows = [row for _, band in sorted(bands.items()) for row in (band[:5], band[5:10]) if row]
        sheet = Image.new("RGB", (5 * 256, 128 * max(1, len(rows))), "white")
        for y, row in enumerate(rows):
            for x, (turn, pair) in enumerate(row):
                sheet.paste(Image.fromarray(pair), (256 * x, 128 * y))
                ImageDraw.Draw(sheet).text((256 * x + 3, 128 * y + 2), f"{turn:+.0f}", "lime")
        return sheet

    def _frontal(self, name: str, samples: Sequence[Sample]) -> Row:
        yaws = np.array(
            [self._seen[s].yaws if s in self._seen else (np.nan, np.nan) for s in samples]
        )
        return Row(name, len(samples), *(abs(yaws) <= FRONTAL).mean(0))

    def _pooled(self, vectors: np.ndarray) -> np.ndarray:
        total = np.nansum(vectors, 0)
        return total / np.linalg.norm(total) if total.any() else self._missed


def table(rows: Sequence[Row]) -> str:
    def cell(value: float | None, percent: bool) -> str:
        return "-" if value is None else f"{value:.2%}" if percent else f"{value:.2f}"

    lines = [f"{'':44}{'count':>7}{'without':>10}{'frontalized':>13}"]
    lines += [
        f"{r.name:44}{r.count:7,}{cell(r.without, r.percent):>10}"
        f"{cell(r.frontalized, r.percent):>13}"
        for r in rows
    ]
    return "\n".join(lines)

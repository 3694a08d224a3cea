"""Groups embeddings by person: average-linkage clustering over their nearest neighbours.

Two groups' likeness is the mean cosine between their faces, so one odd face cannot chain two people
together. The surest merges come first, and two things raise the bar. The more groups there are, the
more strangers look alike by chance. And some faces, such as profiles, are hubs: like many others.
One thing lowers it: a profile and a frontal face score less than two of a kind, whoever they are.
"""

import math
from typing import Any, NamedTuple

import faiss
import numpy as np

NEIGHBOURS = 24
EXACT_UP_TO = 40_000  # faces. With more, the search is approximate
FIRST_LEVEL, STEP = 0.8, 0.025  # of likeness
# The last level: among a hundred groups or fewer, its rise for ten times as many, and its limit.
LAST_LEVEL, RISE, HIGHEST_LAST, FEW = 0.275, 0.13, 0.65, 100
FAINTEST = 0.15  # pairs that are less alike are forgotten
TYPICAL_REACH, HUB_WEIGHT = 0.2, 0.65
# Until the sure merges are made, someone who fills the collection would be taken for a hub.
HUBS_BELOW, MOST_HUB = 0.5, 0.08
FRONTAL, PROFILE, ACROSS_POSES = 30, 60, 0.08  # degrees of yaw, and the likeness added between them
ROUNDS, CHUNK = 3, 1 << 14  # rounds at each level, and rows that are worked on at once


class Groups(NamedTuple):
    numbers: np.ndarray  # (N,): each face's group, named by one of its faces
    rivals: np.ndarray  # (N,): the likeness of that group to the nearest other, or 0


class _Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    likeness: np.ndarray


def grouped(vectors: np.ndarray, yaws: np.ndarray) -> Groups:
    """`vectors` is float32 (N, D), of unit length. Each group's mean overwrites its row."""
    turned = np.interp(abs(yaws), (FRONTAL, PROFILE), (0, 1))
    everyone, sizes = np.arange(len(vectors)), np.ones(len(vectors), np.float32)
    pairs, numbers, level = _neighbours(vectors), everyone, FIRST_LEVEL
    while True:
        alive = np.flatnonzero(numbers == everyone)
        last = min(HIGHEST_LAST, LAST_LEVEL + RISE * math.log10(max(1, len(alive) / FEW)))
        hubs = _hubness(vectors, alive) if level < HUBS_BELOW else np.zeros_like(sizes)
        for _ in range(ROUNDS):
            profiles = np.bincount(numbers, turned, len(sizes)).astype(np.float32) / sizes
            marked = pairs.likeness - hubs[pairs.first] - hubs[pairs.second]
            marked += ACROSS_POSES * abs(profiles[pairs.first] - profiles[pairs.second])
            target = _merges(pairs._replace(likeness=marked), sizes, max(level, last))
            if not (moving := np.flatnonzero(target != everyone)).size:
                break
            _pool(vectors, sizes, moving, target[moving])
            numbers, pairs = target[numbers], _renamed(pairs, target, moving, vectors)
        if level <= last:
            return Groups(numbers, _best(pairs, len(vectors))[numbers])
        level -= STEP


def _hubness(means: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """What to take off each group's likenesses, by how high those to all the others reach."""
    others = _unit(means[alive[:: 1 + len(alive) // 20_000]])
    centre, hubs = others.mean(0), np.zeros(len(means), np.float32)
    covariance = (others - centre).T @ (others - centre) / len(others)
    for rows in (alive[part] for part in _chunks(len(alive))):
        own = _unit(means[rows])
        reach = own @ centre + 2 * np.sqrt(np.vecdot(own @ covariance, own).clip(0))
        hubs[rows] = (HUB_WEIGHT * (reach - TYPICAL_REACH)).clip(-MOST_HUB, MOST_HUB)
    return hubs * (len(alive) / (len(alive) + FEW))  # a few groups say little of which are hubs


def _neighbours(vectors: np.ndarray) -> _Pairs:
    """Each pair once, with its cosine."""
    count, length = vectors.shape
    index: Any
    if count <= EXACT_UP_TO:
        index = faiss.IndexFlatIP(length)
    else:
        cells = 2 * math.isqrt(count)
        index = faiss.index_factory(length, f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.train(vectors[np.random.default_rng(0).choice(count, 40 * cells, replace=False)])
        index.nprobe = 12
    index.add(vectors)
    keys, likenesses = [np.zeros(0, int)], [np.zeros(0, np.float32)]
    for part in _chunks(count):
        likeness, others = index.search(vectors[part], NEIGHBOURS + 1)
        own = np.broadcast_to(part.start + np.arange(len(others))[:, None], others.shape)
        kept = (likeness > FAINTEST) & (others != own) & (others >= 0)
        keys.append(_keys(own[kept], others[kept], count))
        likenesses.append(likeness[kept])
    del index
    unique, places = np.unique(np.concatenate(keys), return_index=True)
    return _Pairs(*_ends(unique, count), np.concatenate(likenesses)[places])


def _merges(pairs: _Pairs, sizes: np.ndarray, level: float) -> np.ndarray:
    """Where each group goes: into its nearest, if that is larger and is itself staying."""
    first, second, likeness = strong = _Pairs(*(c[pairs.likeness >= level] for c in pairs))
    best, everyone = _best(strong, len(sizes)), np.arange(len(sizes))
    nearest = everyone.copy()
    for own, other in (first, second), (second, first):
        top = likeness == best[own]
        nearest[own[top]] = other[top]
    wanted = (sizes[nearest] > sizes) | ((sizes[nearest] == sizes) & (nearest < everyone))
    return np.where(wanted & ~wanted[nearest], nearest, everyone)


def _pool(means: np.ndarray, sizes: np.ndarray, moving: np.ndarray, into: np.ndarray) -> None:
    for part in _chunks(len(moving)):
        movers, (hosts, which) = moving[part], np.unique(into[part], return_inverse=True)
        sums = means[hosts] * sizes[hosts, None]
        np.add.at(sums, which, means[movers] * sizes[movers, None])
        sizes[hosts] += np.bincount(which, sizes[movers])
        means[hosts] = sums / sizes[hosts, None]


def _renamed(pairs: _Pairs, target: np.ndarray, moving: np.ndarray, means: np.ndarray) -> _Pairs:
    """The pairs after some merges. Those of the groups that changed are measured again."""
    changed = np.zeros(len(target), bool)
    changed[moving] = changed[target[moving]] = True
    stale = changed[pairs.first] | changed[pairs.second]
    first, second = target[pairs.first[stale]], target[pairs.second[stale]]
    keys = np.unique(_keys(first, second, len(target))[first != second])
    first, second = _ends(keys, len(target))
    likeness = np.empty(len(keys), np.float32)
    for part in _chunks(len(keys)):
        likeness[part] = np.vecdot(means[first[part]], means[second[part]])
    kept = likeness > FAINTEST
    columns = zip(pairs, (first, second, likeness), strict=True)
    return _Pairs(*(np.concatenate([old[~stale], new[kept]]) for old, new in columns))


def _keys(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    return np.minimum(first, second).astype(np.int64) * count + np.maximum(first, second)


def _ends(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    return (keys // count).astype(np.int32), (keys % count).astype(np.int32)


def _best(pairs: _Pairs, count: int) -> np.ndarray:
    """Each group's highest likeness, or 0."""
    best = np.zeros(count, np.float32)
    for own in pairs.first, pairs.second:
        np.maximum.at(best, own, pairs.likeness)
    return best


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, count, CHUNK)]

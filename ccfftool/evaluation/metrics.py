"""Scores for verification, identification and image quality.

A score of NaN stands for a missed face, and is a wrong answer at every threshold.
"""

from collections.abc import Sequence

import numpy as np


def _penalised(scores: np.ndarray, same: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores), np.where(same, -np.inf, np.inf), scores)


def roc(scores: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and true accept rates, as the threshold falls past each distinct score."""
    scores = _penalised(scores, same)
    order = np.argsort(-scores, kind="stable")
    ends = np.append(scores[order][1:] != scores[order][:-1], True)
    far, tar = (np.append(0, kind[order].cumsum()[ends]) / kind.sum() for kind in (~same, same))
    return far, tar


def auc(scores: np.ndarray, same: np.ndarray) -> float:
    far, tar = roc(scores, same)
    return float(np.trapezoid(tar, far))


def tar_at(scores: np.ndarray, same: np.ndarray, most_far: float) -> float:
    far, tar = roc(scores, same)
    return float(tar[far <= most_far].max())


def best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """The one that gets most pairs right, midway between two scores."""
    known = ~np.isnan(scores)
    values = np.unique(scores[known])
    cuts = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
    rejected_same, rejected_other = (
        np.sort(scores[known & kind]).searchsorted(cuts) for kind in (same, ~same)
    )
    return float(cuts[(rejected_other - rejected_same).argmax()])


def accuracy(scores: Sequence[np.ndarray], same: Sequence[np.ndarray]) -> float:
    """The mean over folds, each at the best threshold for the others, or for itself if alone."""
    shares = []
    for fold, (own, truth) in enumerate(zip(scores, same, strict=True)):
        others = [n for n in range(len(scores)) if n != fold] or [fold]
        cut = best_threshold(
            *(np.concatenate([part[n] for n in others]) for part in (scores, same))
        )
        shares.append(np.where(truth, own > cut, own <= cut).mean())
    return float(np.mean(shares))


def within_rank(scores: np.ndarray, image_index: np.ndarray, rank: int) -> np.ndarray:
    """For scores (probes, gallery), whether each probe's own entry is among its best `rank`."""
    own = scores[np.arange(len(scores)), image_index]
    return ((scores >= own[:, None]).sum(1) <= rank) & ~np.isnan(own)


def kid(a: np.ndarray, b: np.ndarray) -> float:
    """Kernel inception distance: the unbiased squared MMD, with a cubic kernel, of two sets."""

    def kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x.astype(float) @ y.T / x.shape[1] + 1) ** 3

    def within(x: np.ndarray) -> float:
        return kernel(x, x)[~np.eye(len(x), dtype=bool)].mean()

    return float(within(a) + within(b) - 2 * kernel(a, b).mean())

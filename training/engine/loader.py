"""A recipe's batches. Each is a function of the seed, the process's rank and the step alone."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..data.batches import Batch, Samples
from .distributed import ProcessGroup
from .recipe import Recipe


class _Chunks(Dataset[Samples]):
    def __init__(self, recipe: Recipe, rows: int, seed: list[int]) -> None:
        self._recipe, self._rows, self._seed = recipe, rows, seed

    def __getitem__(self, index: int) -> Samples:
        return self._recipe.samples(np.random.default_rng([*self._seed, index]), self._rows)


def load_batches(
    recipe: Recipe, group: ProcessGroup, seed: int, first: int, workers: int
) -> Iterator[Batch]:
    """The batches from step `first` on. Each step adds a chunk of new rows to a ring."""
    rows = max(1, recipe.batch // recipe.per_row)
    new = -(-rows // recipe.uses)
    cv2.setNumThreads(0)  # its threads would not survive a fork
    loader = DataLoader(
        _Chunks(recipe, new, [seed, group.rank]),
        batch_size=None,
        sampler=itertools.count(first),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # so that they share the photos
        generator=torch.Generator(),
    )
    ring: list[torch.Tensor] = []
    for number, samples in enumerate(loader, first):
        with torch.no_grad():
            chunk = recipe.labelled(tuple(part.to(group.device) for part in samples))
        if recipe.uses == 1:
            yield chunk
            continue
        ring = ring or [part.new_empty(recipe.window, *part.shape) for part in chunk]
        for held, part in zip(ring, chunk, strict=True):
            held[number % recipe.window] = part
        if number >= first + recipe.window - 1:
            rng = np.random.default_rng([seed, group.rank, number, 1])
            chosen = torch.tensor(rng.choice(recipe.window * new, rows, False), device=group.device)
            yield tuple(held.flatten(0, 1)[chosen] for held in ring)

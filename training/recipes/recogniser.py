"""One of the papers' recognisers learns to tell the set's people apart.

A photo with no name is a person of its own. Profiled frontals give each person more poses.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..data import augment, batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.pairs import FacePairs, is_frontal
from ..engine.optimizer import Adam, Muon, Optimizer
from ..engine.recipe import Recipe, TrainSettings, Update
from ..export.model_folder import placement
from ..networks.backbones import NETWORKS
from ..networks.layers import Reframe
from ..recognisers import Classifier

MARGIN = 0.2  # taken from the right person's cosine


class RecogniserRecipe(Recipe):
    steps, batch, quantized, outputs = 20_000, 128, False, ("embedding",)
    defaults: ClassVar[dict[str, Any]] = {"network": "resnet50", "width": None, "rate": 2e-3}

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        name, kind = self.options["network"], NETWORKS[self.options["network"]]
        width = self.options["width"] or kind.paper_width
        self.card = {
            "role": "embedder",
            "network": {"name": name, "width": width},
            "input": placement(kind.crop),
        }
        self.network = kind(width)
        self.faces = FacePairs(data, kind.crop)
        self.reframe = Reframe(kind.crop, kind.crop)
        names = [photo.person or number for number, photo in enumerate(self.faces.photos)]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.people = [numbers[name] for name in names]
        length = self.network(torch.zeros(2, 3, *kind.crop.size)).shape[1]
        self.classifier = Classifier(torch.randn(len(numbers), length) * 0.02)
        self.rates = dict.fromkeys(("network", "classifier"), self.options["rate"])

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Adam(part) if part is self.classifier else Muon(part)

    def samples(self, rng: Rng, rows: int) -> Samples:
        def row(number: int) -> tuple[np.ndarray, int]:
            photo, mirror = self.faces.photos[number], rng.random() < 0.5
            if is_frontal(photo) and rng.random() < 0.3:
                shot = self.faces.profiled(
                    photo, mirror, np.array([rng.uniform(-80, 80), rng.normal(0, 8), 0])
                )
            else:
                shot = self.faces.shot(photo, mirror)
            return augment.recolour(
                np.ascontiguousarray(shot.crop), augment.colours(rng)
            ), self.people[number]

        return stacked(map(row, rng.integers(len(self.people), size=rows)))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        crops, people = batch
        self.inputs = self.reframe(batches.pictures(crops), jitter=0.03)
        logits = self.classifier(self.network(self.inputs))
        right = torch.zeros_like(logits).scatter_(1, people[:, None], MARGIN * Classifier.SCALE)
        yield ("network", "classifier"), {"entropy": F.cross_entropy(logits - right, people)}

    def sheet(self) -> np.ndarray:
        return batches.sheet(self.inputs[:60], across=12)

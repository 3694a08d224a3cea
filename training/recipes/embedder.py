"""The embedder learns a teacher's embedding, and on the way its feature maps.

The maps give thousands of targets for each face, where the embedding gives 256, so the student
learns many times faster. Its `quality` predicts how near its embedding is to the teacher's of the
unspoiled face.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ccfftool.errors import CcffError

from ..data import batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.face_samples import FaceSamples, as_in_inference
from ..engine.recipe import Recipe, TrainSettings, Update
from ..export.model_folder import export, placement
from ..export.whitening import whitened
from ..networks.embedder import TEACHER_CROP, Embedder, SmallEmbedder, Staged
from ..networks.layers import Reframe, head
from ..recognisers import TeacherFeatures, embedder_of, standardized

MAP_WEIGHTS = (0.3, 1.0, 1.0)  # at strides 4, 8 and 16
LAST_MAP_WEIGHT = 0.1  # the share of those that is left at the end of the run
MOST_PHOTOS, PROFILE_WEIGHT = 14, 4.0  # for whitening: of one person, and against other photos' 1


class EmbedderRecipe(Recipe):
    steps, batch = 24_000, 32
    network: Staged

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        if settings.teacher is None:
            raise CcffError("the embedder needs --teacher: the file reid-retail-0095.onnx")
        self.rates = dict.fromkeys(("network", "adapters"), 2e-3 if settings.init else 4e-3)
        if settings.small_embedder:
            self.network = SmallEmbedder()
        else:
            self.network = embedder_of(settings.init) if settings.init else Embedder()
        rated = isinstance(self.network, Embedder)
        self.outputs = ("embedding", "quality") if rated else ("embedding",)
        self.teacher = TeacherFeatures(settings.teacher)
        self.reframe = Reframe(TEACHER_CROP, self.network.crop)
        self.card = {"role": "embedder", "input": placement(self.network.crop)}
        widths = zip(self.network.widths, self.teacher.MAPS.values(), strict=True)
        self.adapters = nn.ModuleList(head(ours, theirs, 1) for ours, theirs in widths)
        self.faces = FaceSamples(data)

    def samples(self, rng: Rng, rows: int) -> Samples:
        return stacked(self.faces.row(rng) for _ in range(rows))

    def labelled(self, batch: Batch) -> Batch:
        clean, shown = batch
        *maps, embedding = self.teacher(clean)
        return shown, embedding.float(), *map(standardized, maps)

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        shown, embedding, *maps = batch
        self.inputs = batches.pictures(shown)
        if self.network.crop != TEACHER_CROP:
            self.inputs = self.reframe(self.inputs)
        features = self.network.features(self.inputs)
        cosine = F.cosine_similarity(features[-1].float(), embedding)
        errors = [
            weight * F.mse_loss(adapter(ours).float(), theirs)
            for weight, adapter, ours, theirs in zip(
                MAP_WEIGHTS, self.adapters, features, maps, strict=False
            )
        ]
        fade = max(LAST_MAP_WEIGHT, 1 - step / self.steps)
        losses = {"distance": 1 - cosine.mean(), "maps": fade * torch.stack(errors).sum()}
        if isinstance(self.network, Embedder):
            quality = self.network.quality(self.inputs, features).float()[:, 0]
            losses["quality"] = F.mse_loss(quality, cosine.detach().clamp(min=0))
        yield ("network", "adapters"), losses

    def sheet(self) -> np.ndarray:
        return batches.sheet(self.inputs[:64], across=8)

    def finish(self, run: Path) -> None:
        counts: Counter[str] = Counter()
        named = []
        for photo in self.faces.photos:
            counts[photo.person] += 1
            if photo.person and counts[photo.person] <= MOST_PHOTOS:
                named.append(photo)
        named = [photo for photo in named if counts[photo.person] > 1]
        profiles = torch.tensor(
            [photo.collection.endswith("profile") for photo in named], dtype=torch.bool
        )
        weights = torch.where(profiles, PROFILE_WEIGHT, 1.0)
        crops = np.array([as_in_inference(photo, self.network.crop) for photo in named])
        network = whitened(self.network, crops, [photo.person for photo in named], weights)
        export(network, self.outputs, self.card, run)

"""FF-GAN: R, G, D and C, in the paper's three stages or by its Multi-PIE schedule."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ccfftool.errors import CcffError
from ccfftool.face3d.morphable import Morphable
from ccfftool.models.cards import BUILTIN

from ..data import batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.pairs import FacePairs
from ..engine import checkpoint
from ..engine.distributed import size as world_size
from ..engine.optimizer import Adam, Optimizer
from ..engine.recipe import Recipe, TrainSettings, Update, kept_losses
from ..export import model_folder
from ..networks.backbones import FACE_100
from ..papers import ff_losses as losses
from ..papers.ff_labels import Labels
from ..papers.ff_networks import Discriminator, ToFront
from ..recognisers import Classifier, Recogniser

PLACE = model_folder.placement(FACE_100)
EVEN = dict.fromkeys(("rec", "id", "tv", "sym", "gan"), 1.0)
DECAY_EPOCHS = 20
PROFILED = 6  # an epoch has each real pair, and each frontal at this many angles


class Stage(NamedTuple):
    epochs: int
    rate: float  # as a share of --rate
    weights: dict[str, float]
    together: bool = False  # C learns too, and G's losses reach R


_DETAIL = EVEN | {"tv": 0.5, "sym": 0.8}
SCHEDULES = {
    "wild": (
        Stage(20, 1, EVEN | {"rec": 0, "id": 0.01}),
        Stage(20, 1, _DETAIL),
        Stage(10, 0.005, _DETAIL, True),
    ),
    "multipie": (Stage(10, 0.5, EVEN), Stage(10, 0.25, EVEN, True)),
}


class FfGanRecipe(Recipe):
    steps, batch, replayable, quantized, outputs = 0, 128, False, False, ("view",)
    defaults: ClassVar[dict[str, Any]] = {
        "width": 64,
        "rate": 2e-4,
        "recogniser": "builtin",
        "without": (),
        "schedule": "wild",
        "stages": None,
        "coefficients": None,
        "face_model": None,
    }
    network: ToFront
    importance: torch.Tensor

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        o, self.faces = self.options, FacePairs(data, FACE_100)
        self.fine_tuning, self.kept = o["schedule"] == "multipie", kept_losses(EVEN, o["without"])
        if self.fine_tuning and not (settings.init and self.faces.real):
            raise CcffError("the multipie schedule needs --init, an ff-gan run, and real pairs")
        self.stages = SCHEDULES[o["schedule"]]
        epochs = o["stages"] or [stage.epochs for stage in self.stages]
        if len(epochs) != len(self.stages) or not sum(epochs):
            raise CcffError(f"--stages takes the epochs of each of {len(self.stages)} stages")
        pairs = len(self.faces.real) + (
            0 if self.fine_tuning else PROFILED * len(self.faces.frontals)
        )
        self.epoch = -(-pairs // (self.batch * world_size()))
        self.steps = self.steps or sum(epochs) * self.epoch
        self.ends = np.cumsum(epochs) / sum(epochs) * self.steps

        self.labels = Labels(
            self.faces, Morphable.load(o["face_model"] or BUILTIN / "face"), o["coefficients"]
        )
        self.register_buffer("importance", torch.tensor(self.labels.importance).float(), False)
        self.card = {
            "role": "generator",
            "method": settings.method,
            "input": PLACE,
            "output": PLACE,
        }
        self.network = ToFront(self.labels.counts, o["width"])
        self.discriminator = Discriminator(o["width"])
        small = settings.small_embedder or bool(
            settings.init and checkpoint.holds_small_embedder(settings.init)
        )
        self.recogniser = Recogniser(o["recogniser"], FACE_100, small).requires_grad_(True)
        self.classifier = self._imprinted()
        parts = (
            "network.regressor",
            "network.generator",
            "discriminator",
            "recogniser",
            "classifier",
        )
        self.rates = dict.fromkeys(parts, o["rate"])

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Adam(part, decay=2e-4)

    def stage(self, step: int) -> Stage:
        return self.stages[min(int((step >= self.ends).sum()), len(self.stages) - 1)]

    def rate(self, name: str, step: int) -> float:
        stage = self.stage(step)
        decays = 0 if stage.together or self.fine_tuning else step // (DECAY_EPOCHS * self.epoch)
        return self.rates[name] * stage.rate * 0.1**decays

    def samples(self, rng: Rng, rows: int) -> Samples:
        def row() -> tuple[np.ndarray | int, ...]:
            x, y = self.faces.pair(rng, real=True if self.fine_tuning else None)
            person = self.faces.people.get(x.photo.person, -1)
            p, mirrored, mask = self.labels(x)
            if not self.fine_tuning:
                return x.crop, y.crop, person, mask, p, mirrored
            profiled = self.faces.pair(rng, real=False)[0]
            return (
                x.crop,
                y.crop,
                person,
                mask,
                p,
                mirrored,
                profiled.crop,
                self.labels(profiled)[0],
            )

        return stacked(row() for _ in range(rows))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        turned, frontal, people, mask, *labels = batch
        x, y, stage = batches.pictures(turned), batches.pictures(frontal), self.stage(step)
        weights = {name: stage.weights[name] for name in self.kept if stage.weights[name]}
        both = torch.cat([x, x.flip(3)]) if "sym" in weights else x
        with torch.set_grad_enabled(stage.together or not self.fine_tuning):
            p = self.network.regressor(both)
        if self.fine_tuning:  # profiled faces are mixed in, for R alone
            terms = {
                "p": losses.coefficients(
                    self.network.regressor(batches.pictures(labels[2])), labels[3], self.importance
                )
            }
        else:
            terms = {"p": losses.coefficients(p, torch.cat(labels)[: len(p)], self.importance)}
        outputs = self.network.generator(both, p if stage.together else p.detach())
        generated = outputs[: len(x)]
        self.inputs, self._shown = x, (x, generated.detach(), y)

        if "gan" in weights:
            real, fake = self.discriminator(y), self.discriminator(generated.detach())
            yield "discriminator", {"dis": losses.gan(real, True) + losses.gan(fake, False)}
            terms["gan"] = losses.gan(self.discriminator(generated), True)
        if "rec" in weights:
            terms["rec"] = losses.reconstruction(generated, y)
        if "tv" in weights:
            terms["tv"] = losses.variation(generated)
        if "sym" in weights:
            terms["sym"] = losses.symmetry(generated, outputs[len(x) :], mask)
        if "id" in weights:
            with torch.no_grad():
                source = self._embed(x)
            features = self._embed(generated)
            terms["id"] = losses.identity(self.classifier(features), people, features, source)
        weighted = {name: loss * weights.get(name, 1) for name, loss in terms.items()}
        yield ("network.regressor", "network.generator"), weighted

        if stage.together and self.faces.people:  # C learns from real inputs only
            entropy = F.cross_entropy(
                self.classifier(self._embed(x)), people, ignore_index=-1, reduction="sum"
            )
            yield ("recogniser", "classifier"), {"c": entropy / len(x)}

    def sheet(self) -> np.ndarray:
        return batches.sheet(*(part[:24] for part in self._shown), across=4)

    def start_from(self, folder: Path) -> None:
        checkpoint.load_networks(self, ["network", "discriminator", "recogniser"], folder)

    def _embed(self, pictures: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.recogniser(pictures)[-1].float())

    def _imprinted(self) -> Classifier:
        """C's last layer starts as an embedding of each person."""
        by_turn = sorted(self.faces.photos, key=lambda p: -abs(p.mesh.pose[0]) if p.mesh else 0)
        of_person = {photo.person: photo for photo in by_turn}
        photos = [of_person[name] for name in self.faces.people] or self.faces.photos[:1]
        crops = torch.from_numpy(np.stack([self.faces.shot(photo, False).crop for photo in photos]))
        with torch.no_grad():
            return Classifier(
                torch.cat([self._embed(batches.pictures(part)) for part in crops.split(64)])
            )

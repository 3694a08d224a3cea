"""The generator learns to complete a head, while its flow stays frozen.

It learns what heads look like from frontal photos, with parts hidden as a turned face hides them.
Real turned faces go through it too, for the critic and the recognisers to judge.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.errors import CcffError
from ccfftool.ops.geometry import VIEW

from ..data import batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.completion_samples import CompletionSamples
from ..data.dataset import TrainingSet
from ..data.hiding import Hiding, Lesson
from ..engine.optimizer import Muon, Optimizer
from ..engine.recipe import Losses, Recipe, TrainSettings, Update
from ..networks import canvas
from ..networks.canvas import SIDE, in_view, ramp
from ..networks.completion import Completed, Shown
from ..networks.discriminator import Discriminator
from ..networks.generator import Generator
from ..recognisers import Perception, Recogniser, Teacher
from .flow import CARD, has_completion, start_generator

WEIGHTS = {
    "exact": 4, "around": 1.5, "outline": 1, "features": 0.25, "textures": 0.6,
    "kept": 2, "seam": 40, "tint": 3, "blots": 80, "identity": 2, "likeness": 3, "real": 0.1,
}  # fmt: skip
FRONTAL_STEPS = 800  # a head must look right before it is asked to look real, or like anyone
RISING_STEPS = 200  # over which those demands then come in
RECOGNISED_FROM = (45, 55)  # degrees of yaw. Short of them, the photo shows who it is


class Studied(NamedTuple):
    views: Tensor
    recognised: Tensor  # the same, with the gradient that a recogniser may give
    features: list[Tensor]  # the recogniser's, ending in its embedding
    textures: list[Tensor]  # the ResNet's


class GeneratorRecipe(Recipe):
    steps, batch, per_row = 12_000, 48, 2
    defaults: ClassVar[dict[str, Any]] = {"second_teacher": None, "perceptual": None, "matte": None}
    outputs, card = Generator.OUTPUTS, CARD
    network: Generator
    oval: Tensor
    inner: Tensor  # 1 over the eyes, nose and mouth

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        if settings.init is None or settings.teacher is None:
            raise CcffError(
                "the generator needs --init, a flow run, and --teacher, an embedder run"
            )
        second, perceptual = self.options["second_teacher"], self.options["perceptual"]
        self.frontal_steps = min(FRONTAL_STEPS, self.steps // 2)
        if has_completion(settings.init):
            self.frontal_steps = 0
        self.rates = {"network.matte": 2e-3, "network.completion": 1.5e-3, "critic": 6e-4}
        recogniser = Recogniser(settings.teacher, VIEW)
        self.recogniser, self.reframe = recogniser.network, recogniser.reframe
        self.network, self.hiding = Generator(), Hiding()
        self.rim = canvas.FarRim(VIEW.size[0], 14)
        self.critic = Discriminator(self.recogniser.widths, Perception.WIDTHS if perceptual else ())
        self.network.flow.eval().requires_grad_(False)
        self.teacher = second and Teacher(second)
        self.perception = perceptual and Perception(perceptual)
        self.source = CompletionSamples(data, self.options["matte"])
        self.register_buffer("oval", in_view(ramp(canvas.face_radius(SIDE), 1.1, 0.8)), False)
        self.register_buffer("inner", in_view(ramp(canvas.face_radius(SIDE), 0.9, 0.6)), False)

    def start_from(self, folder: Path) -> None:
        start_generator(self.network, folder)

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Muon(part, momentum=0.8)  # each player's target moves

    def samples(self, rng: Rng, rows: int) -> Samples:
        return stacked(self.source.row(rng) for _ in range(rows))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        crops, masks, labelled, likenesses, frontals, frontal_masks = batch
        network, n = self.network, len(crops)
        masks, frontal_masks = (m.permute(0, 3, 1, 2) / 255 for m in (masks, frontal_masks))
        self.inputs = canvas.marked(batches.pictures(crops), masks[:, :1])
        with torch.no_grad():
            small = network.small(self.inputs)
            seen, _ = network.seen(small)
        matte = network.matte(small.picture)
        weight = small.inside * labelled.view(-1, 1, 1, 1)
        wrong = F.binary_cross_entropy_with_logits(matte, F.avg_pool2d(masks[:, 1:], 2), weight)
        yield "network.matte", {"matte": wrong}

        with torch.no_grad(), canvas.full_precision(matte):
            wild, trusted = network.shown(self.inputs, small, seen, matte.detach())
            yaw = seen.pose[:, :1, None, None]
            lesson = self.hiding(network, batches.pictures(frontals), frontal_masks, trusted, yaw)
        # At first only the frontal faces go through, which is several times quicker.
        if (judged := step - self.frontal_steps) < 0:
            shown = lesson.shown
        else:
            shown = Shown(*map(torch.cat, zip(lesson.shown, wild, strict=True)))
        made = network.completion(shown)
        views = made.view.detach()
        self._last = in_view(self.inputs).clamp(min=-1), views[-n:], lesson.view, views[:n]

        # Past a frontal photo's edge all three views are blanked, or the critic would tell.
        known = F.interpolate(in_view(lesson.known), scale_factor=2)
        # Nothing holds a turned head's hair and outline to the truth, and there the critic and the
        # recognisers would be won over with patterns. So their gradients reach only its face.
        judged_views = torch.cat([made.view[:n], views[n:].lerp(made.view[n:], self.oval)])
        reach = self.inner * ramp(yaw, *RECOGNISED_FROM) if judged >= 0 else None
        fake = self._studied(judged_views * known.repeat(len(views) // n, 1, 1, 1), reach)
        with torch.no_grad():
            real = self._studied(lesson.view * known, reach)
        losses = self._frontal_losses(made, lesson, known) | _feature_losses(fake, real)
        if judged >= 0:
            losses |= self._turned_losses(made.view[n:], wild)
            judgements = self._judgements(fake, real, batches.pictures(likenesses))
            rising = min(1, (judged + 1) / RISING_STEPS)
            losses |= {name: loss * rising for name, loss in judgements.items()}
        yield "network.completion", {name: loss * WEIGHTS[name] for name, loss in losses.items()}
        if judged >= 0:
            yield "critic", {"critic": self._critics_loss(fake, real)}

    def sheet(self) -> np.ndarray:
        return batches.sheet(*(part[:24] for part in self._last))

    def _studied(self, views: Tensor, reach: Tensor | None) -> Studied:
        """`reach` is where the recognisers may change each turned face, once they have a say."""
        recognised, features = views, []
        if reach is not None:
            recognised = _leashed(views, reach)
            features = self.recogniser.features(self.reframe(recognised))
        textures = self.perception(views) if self.perception else []
        return Studied(views, recognised, features, textures)

    def _judgements(self, fake: Studied, real: Studied, likenesses: Tensor) -> Losses:
        """`fake` holds the views of the frontal faces, and then of the turned ones."""
        with torch.no_grad():
            theirs = self.recogniser.features(self.reframe(likenesses))[-1]
        scores = self.critic(fake.views, fake.features[:3], fake.textures)
        losses = {
            "identity": _distance(fake.features[-1], torch.cat([real.features[-1], theirs])),
            "real": _sum(F.softplus(-s).mean() for s in scores) / len(scores),
        }
        if self.teacher:
            with torch.no_grad():
                theirs = self.teacher(torch.cat([real.views, likenesses]))
            # The jitter spoils any pattern that would please the teacher alone.
            ours = self.teacher(fake.recognised, jitter=0.015)
            losses["likeness"] = _distance(ours, theirs)
        return losses

    def _critics_loss(self, fake: Studied, real: Studied) -> Tensor:
        def both(fakes: list[Tensor], reals: list[Tensor]) -> list[Tensor]:
            return [torch.cat([a.detach(), b]) for a, b in zip(fakes, reals, strict=True)]

        (views,), n = both([fake.views], [real.views]), len(fake.views)
        scores = self.critic(
            views, both(fake.features[:3], real.features[:3]), both(fake.textures, real.textures)
        )
        hinges = (F.relu(1 + s[:n]).mean() + F.relu(1 - s[n:]).mean() for s in scores)
        return _sum(hinges) / len(scores) / 2

    def _frontal_losses(self, made: Completed, lesson: Lesson, known: Tensor) -> Losses:
        n = len(known)
        view_matte, wide_matte = (logits[:n] for logits in made.mattes)
        outline = [
            F.binary_cross_entropy_with_logits(
                view_matte, in_view(lesson.person), in_view(lesson.known)
            ),
            F.binary_cross_entropy_with_logits(wide_matte, lesson.person, lesson.known),
        ]
        painted = lesson.known * (1 - lesson.shown.kept)
        return {
            "exact": ((made.view[:n] - lesson.view).abs() * known * (0.5 + self.oval)).mean(),
            "around": ((made.around[:n] - lesson.wide).abs() * painted).mean(),
            "outline": _sum(outline),
        }

    def _turned_losses(self, view: Tensor, shown: Shown) -> Losses:
        """These hold a real turned face to its photo, which the other losses would trade away."""
        kept = F.interpolate(in_view(shown.kept), scale_factor=2)
        change = (view - shown.view) * kept
        mirrored = (view - shown.view.flip(3)) * kept.flip(3) * (1 - kept)
        on_face, rim = (change + mirrored) * self.oval, ramp(self.rim(kept), 0, 0.3)
        # Where the photo gives way to its mirror image, their light differs. It may change slowly.
        relit = F.avg_pool2d(view - shown.view.flip(3), 2).diff(dim=3)
        joined = F.avg_pool2d(rim * kept.flip(3) * self.oval, 2)
        return {
            "kept": (change * (1 - rim)).abs().mean(),
            "seam": (relit.square() * torch.minimum(joined[..., 1:], joined[..., :-1])).mean(),
            "tint": on_face.mean((2, 3)).abs().mean(),
            "blots": (on_face - on_face.mean(1, keepdim=True)).square().mean(),
        }


def _feature_losses(fake: Studied, real: Studied) -> Losses:
    n, losses = len(real.views), {}
    if real.features:
        losses["features"] = _sum(
            (a[:n] - b).abs().float().mean() / b.abs().float().mean()
            for a, b in zip(fake.features[:3], real.features[:3], strict=True)
        )
    if real.textures:
        pairs = zip(fake.textures, real.textures, strict=True)
        losses["textures"] = _sum((a[:n] - b).float().square().sum(1).mean() for a, b in pairs)
    return losses


def _leashed(views: Tensor, reach: Tensor) -> Tensor:
    """The same views, frontal and then any turned ones, with less of a gradient.

    A recogniser can be won over with coloured blots, so it moves only brightness. A turned face's
    target is its own photo, pose and all, so both halves move alike, and only in `reach`.
    """
    grey = views.mean(1, keepdim=True)
    frontal, turned = grey[: len(reach)], grey[len(reach) :]
    free = torch.cat([frontal, (turned + turned.flip(3)) / 2 * reach[: len(turned)]])
    return views.detach() + (free - free.detach())


def _sum(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).sum()


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(ours.float(), theirs.float()).mean()

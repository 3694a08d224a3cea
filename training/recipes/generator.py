"""The generator's second half learns to make a head of the warp, while the flow stays frozen."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.errors import CcffError
from ccfftool.ops.geometry import OVAL_CENTRE, VIEW

from ..data import batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.refiner_samples import RefinerSamples
from ..engine.optimizer import Muon, Optimizer
from ..engine.recipe import Recipe, TrainSettings, Update
from ..networks import outline
from ..networks.discriminator import Discriminator
from ..networks.flow import FLOW_SIDE, VIEW_LEFT, places
from ..networks.generator import Generator
from ..recognisers import Perception, Recogniser, Teacher
from .flow import CARD

WEIGHTS = {
    "exact": 5, "studio": 5, "kept": 5, "blots": 100, "nudge": 0.03, "features": 0.25,
    "textures": 0.6, "identity": 0.9, "likeness": 1.0, "real": 0.05, "tint": 3, "calm": 2,
    "mirror": 4,
}  # fmt: skip


class GeneratorRecipe(Recipe):
    steps, batch, per_row, uses = 9_800, 20, 4, 2
    defaults: ClassVar[dict[str, Any]] = {"second_teacher": None, "perceptual": None}
    outputs, card = Generator.OUTPUTS, CARD
    network: Generator
    oval: Tensor
    beside: Tensor
    radius: Tensor
    cells: Tensor
    spokes: Tensor

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        if settings.init is None or settings.teacher is None:
            raise CcffError(
                "the generator needs --init, a flow run, and --teacher, an embedder run"
            )
        second, perceptual = self.options["second_teacher"], self.options["perceptual"]
        self.rates = {"network.refiner": 1.2e-3, "critic": 6e-4}
        recogniser = Recogniser(settings.teacher, VIEW, settings.small_embedder)
        self.recogniser, self.reframe = recogniser.network, recogniser.reframe
        self.network = Generator()
        self.critic = Discriminator(self.recogniser.widths, Perception.WIDTHS if perceptual else ())
        self.network.flow.eval().requires_grad_(False)
        self.teacher = second and Teacher(second)
        self.perception = perceptual and Perception(perceptual)
        self.source = RefinerSamples(data)

        cells = places(FLOW_SIDE) - torch.tensor([VIEW_LEFT, 0])
        self.register_buffer("oval", outline.face_oval(VIEW.size[0]), False)
        beside = ((outline.face_radius(VIEW.size[0]) - 1.2) / 0.2).clamp(0, 1)
        self.register_buffer("beside", beside, False)
        self.far = outline.FarSide(VIEW.size[0])
        self.register_buffer("radius", outline.face_radius(FLOW_SIDE), False)
        self.register_buffer("cells", cells, False)
        self.register_buffer("spokes", cells - torch.tensor(OVAL_CENTRE), False)

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Muon(part, momentum=0.8)  # each player's target moves

    def samples(self, rng: Rng, rows: int) -> Samples:
        return stacked(self.source.row(rng) for _ in range(rows))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        n = len(batch[0])
        paired, wild, judged = np.s_[: 2 * n], np.s_[2 * n :], np.s_[n:]
        crops, targets, known, flows, exact, frontals = (
            b.transpose(0, 1).flatten(0, 1) for b in batch
        )
        crop, person, photos = map(batches.pictures, (crops, targets, frontals))
        exact = exact.float().view(-1, 1, 1, 1)
        with torch.no_grad():
            small = self.network.flow.halve(crop)
            seen = self.network.flow(small)
            # From here to full profile, the warp says less and less about ears, hair and neck.
            profile = ((seen.pose[:, :1, None, None] - 22) / 33).clamp(0, 1)
            # Most of the flow's error is taken out, or the exact loss would reward blur.
            spoiled = self._spoiled(seen.flow.lerp(flows, 0.7), profile)
            seen = seen._replace(flow=seen.flow.lerp(spoiled, exact))
            far = self.far(seen.pose)

            def mirrored(picture: Tensor, rows: slice = np.s_[:]) -> Tensor:
                return picture.lerp(picture.flip(3), far[rows])

            # What must be mirrored is mirrored in the target too, or the loss would blur it.
            target = torch.cat([mirrored(person)[paired], person[wild]])
            # And in the critic's photos, or it would be paid off with a blot on one side.
            photos = mirrored(photos, judged)
            known, wanted = mirrored(known[:, None].float()), self._features(target)
            trusted = self.oval + (1 - self.oval) * (1 - 0.96 * profile)
            shown = mirrored(self.network.enlarge(seen.visible.sigmoid() ** 4).float()) * trusted
        view, warped, nudge, _ = self.network.render(crop, small, seen)
        features, textures = self._features(view), self._textures(view)
        self.inputs, self._last = crop, (warped.detach(), view.detach(), target)

        error, change = (view - target) * known, view - mirrored(warped.detach())
        # A recogniser can be won over with coloured blots, which no face has.
        blots = (change - change.mean(1, keepdim=True)).square()
        # Studio pairs differ in hair and posture, so only their broad shapes are compared.
        studio = F.avg_pool2d(error * (1 - exact) * (0.4 + self.oval), 4)
        unlike = [
            (ours[paired] - theirs[paired]).abs().float().mean() / theirs.abs().float().mean()
            for ours, theirs in zip(features[:3], wanted[:3], strict=True)
        ]
        # What lies beside a profile's head is unknown, and plain is better than the critic's blots.
        beside = self.beside * profile**2
        backdrop = (view.detach() * self.beside).sum((2, 3), keepdim=True) / self.beside.sum()
        bends = [nudge.diff(dim=axis).square().mean() for axis in (2, 3)]
        fake = view[judged], [f[judged] for f in features[:3]], [t[judged] for t in textures]
        losses = {
            "exact": (error.abs() * exact * (0.25 + 0.25 * trusted + self.oval))[paired].mean(),
            "studio": studio[paired].abs().mean(),
            "kept": (change.abs() * shown)[wild].mean(),
            "blots": (blots * (shown + 0.15 * self.oval)).mean(),
            "tint": (change * shown * self.oval).mean((2, 3)).abs().mean(),
            "calm": ((view - backdrop).abs() * beside * (1 - exact)).mean(),
            "mirror": ((view - view.flip(3)).abs() * far * profile).mean(),
            "nudge": torch.stack(bends).sum(),
            "features": torch.stack(unlike).sum(),
            "identity": _distance(features[-1], wanted[-1]),
            "real": torch.stack([F.softplus(-s).mean() for s in self.critic(*fake)]).mean()
            * min(1, step / 200),
        }
        if self.perception:
            with torch.no_grad():
                true = self.perception(view[paired].lerp(target[paired], known[paired]))
            gaps = [
                (a[paired] - b).float().square().sum(1).mean()
                for a, b in zip(textures, true, strict=True)
            ]
            losses["textures"] = torch.stack(gaps).sum()
        if self.teacher:
            with torch.no_grad():
                likeness = self.teacher(person)
            # The jitter spoils any pattern that would please the teacher alone.
            losses["likeness"] = _distance(self.teacher(view, jitter=0.015), likeness)
        yield "network.refiner", {name: loss * WEIGHTS[name] for name, loss in losses.items()}

        def both(fakes: list[Tensor], reals: list[Tensor]) -> list[Tensor]:
            return [torch.cat([a.detach(), b]) for a, b in zip(fakes, reals, strict=True)]

        (pictures,) = both([fake[0]], [photos])
        scores = self.critic(
            pictures,
            both(fake[1], self._features(photos)[:3]),
            both(fake[2], self._textures(photos)),
        )
        hinges = [F.relu(1 + s[: 3 * n]).mean() + F.relu(1 - s[3 * n :]).mean() for s in scores]
        yield "critic", {"critic": torch.stack(hinges).mean() / 2}

    def sheet(self) -> np.ndarray:
        every = -(-len(self.inputs) // 24)
        return batches.sheet(*(part[::every] for part in (self.inputs, *self._last)))

    def _spoiled(self, flow: Tensor, profile: Tensor) -> Tensor:
        """A profiled head's flow, as wrong around the face as a real profile's is.

        There, the ears, neck and hair are stretched over what should be background.
        """
        noise = torch.randn(len(flow), 3, 6, 6, device=flow.device)
        noise = F.interpolate(noise, size=FLOW_SIDE, mode="bicubic").float()
        pull = (noise[:, 2:] + noise[:, 2:, :1, :1] - 0.3).sigmoid() * profile
        outside = (self.radius - 0.95).clamp(min=0)
        inward = (pull[:, 0] * outside / self.radius)[..., None] * self.spokes
        grid = (self.cells - inward) * 2 / VIEW.size[0] - 1
        spots = F.grid_sample(
            self.network.places + flow, grid, padding_mode="border", align_corners=False
        )
        return spots - self.network.places + noise[:, :2] * profile * (0.7 + 10 * outside)

    def _features(self, view: Tensor) -> list[Tensor]:
        return self.recogniser.features(self.reframe(view))

    def _textures(self, view: Tensor) -> list[Tensor]:
        return self.perception(view) if self.perception else []


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(ours.float(), theirs.float()).mean()

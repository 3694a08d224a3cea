"""The generator's second half learns to make a face of the warp, while the flow stays frozen.

Each batch has three kinds of sample: profiled frontals, whose true view is known to the pixel;
studio pairs, whose true view is known roughly; and real turned faces, with no true view.
"""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccfftool import geometry
from ccfftool.detection import landmarks_of
from ccfftool.errors import CcffError
from ccfftool.geometry import VIEW, VIEW_LANDMARKS

from .. import augment, networks, profiler, turned
from ..augment import Rng, pick
from ..critics import Critic
from ..dataset import Photo, TrainingSet
from ..export import load_weights
from ..networks import EMBEDDER_CROP, GENERATOR_CROP, VIEW_LEFT
from ..trainer import Losses, Recipe, Settings
from .flow import FlowRecipe


class Sample(NamedTuple):
    crop: np.ndarray
    target: np.ndarray  # the true view, or else some picture of the same person, framed as a view
    known: np.ndarray  # where `target` is the true view
    flow: np.ndarray  # the true flow, or zeros


class GeneratorRecipe(Recipe):
    steps, batch = 9_800, 20
    rates: ClassVar = {"network.refiner": 1.5e-3, "critic": 1e-3}
    outputs, card = FlowRecipe.outputs, FlowRecipe.card
    network: networks.Generator
    face_grid: Tensor
    oval: Tensor

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        if settings.init is None or settings.teacher is None:
            raise CcffError(
                "the generator needs --init, a flow run, and --teacher, an embedder run"
            )
        self.network, self.critic = networks.Generator(), Critic()
        self.recogniser = networks.Embedder().eval().requires_grad_(False)
        load_weights(self.recogniser, settings.teacher)
        self.network.flow.eval().requires_grad_(False)

        self.faces = turned.TurnedFaces(data)
        fronts = {p.sitting: p for p in data.photos if p.collection.endswith("-front") and p.mesh}
        pairs = [
            (p, fronts[p.sitting]) for p in data.photos if p.sitting in fronts and len(p.faces)
        ]
        london = [pair for pair in pairs if pair[0].collection.startswith("london")]
        self.pairs = pairs + london * 6  # Pointing'04 has most of the photos, but only 12 people
        # Tight crops have smeared borders, which the critic must not take for real.
        self.whole = [p for p in self.faces.frontals if _holds_view(p)]

        axis = np.arange(EMBEDDER_CROP.size[0]) + 0.5
        spots = geometry.apply(
            EMBEDDER_CROP.maps(VIEW_LANDMARKS), np.stack(np.meshgrid(axis, axis), -1)
        )
        self.register_buffer("face_grid", torch.tensor(spots / 64 - 1).float()[None], False)
        self.register_buffer("oval", networks.face_oval(VIEW.size[0]), False)

    def updates(self, rng: Rng, step: int) -> Iterator[tuple[str, Losses]]:
        n, m = self.batch * 2 // 5, self.batch * 13 // 20
        exact, studio, paired, wild = np.s_[:n], np.s_[n:m], np.s_[:m], np.s_[m:]
        makers = [self._profiled] * n + [self._studio] * (m - n) + [self._wild] * (self.batch - m)
        samples = [_varied(rng, make(rng)) for make in makers]
        crops, targets, knowns, flows = zip(*samples, strict=True)
        crop, target = augment.to_batch(crops), augment.to_batch(targets)
        known = torch.from_numpy(np.stack(knowns))[:, None].float()
        with torch.no_grad():
            flow, visible, pose, _ = self.network.flow(crop)
            # Half of the flow's error is taken out, or the exact loss would reward blur.
            flow[exact] = (flow[exact] + torch.from_numpy(np.stack(flows[exact]))) / 2
            far = networks.far_side(pose, VIEW.size[0])

            def mirrored(picture: Tensor) -> Tensor:
                return picture.lerp(picture.flip(3), far)

            # What must be mirrored is mirrored in the target too, or the loss would blur it.
            target[paired], known = mirrored(target)[paired], mirrored(known)
            wanted = self._features(target)
            shown = mirrored(self.network.enlarge(visible.sigmoid() ** 4).float())
        view, warped, nudge = self.network.render(crop, flow, visible, pose)
        features = self._features(view)
        self.inputs = crop
        self._last = warped, view.detach(), target

        error, change = (view - target) * known, view - mirrored(warped.detach())
        # The recogniser can be won over with coloured blots, which no face has.
        painted, blots = change.abs(), (change - change.mean(1, keepdim=True)).square()
        # Studio pairs differ in hair and posture. The warp answers for their outline; paint,
        # which would fog it, answers only for the face.
        outline = F.avg_pool2d(((mirrored(warped) - target) * known)[studio], 8).abs().mean()
        face = F.avg_pool2d(error[studio] * self.oval**3, 4).abs().mean()
        unlike = [
            (ours[paired] - theirs[paired]).abs().float().mean() / theirs.abs().float().mean()
            for ours, theirs in zip(features[:3], wanted[:3], strict=True)
        ]
        bends = [nudge.diff(dim=axis).square().mean() for axis in (2, 3)]
        scores = [score.mean() for score in self.critic(view, features)]
        losses = {
            "exact": (error[exact].abs() * (0.5 + self.oval)).mean() * 5,
            "studio": face * 5 + outline * 2 + (painted[studio] * (1 - self.oval**3)).mean() * 5,
            "kept": (painted * shown)[wild].mean() * 4,
            "blots": (blots * (shown + 0.15)).mean() * 200,
            "nudge": torch.stack(bends).sum() * 0.03,
            "features": torch.stack(unlike).sum() * 0.4,
            "identity": 1 - F.cosine_similarity(features[-1].float(), wanted[-1].float()).mean(),
            "real": -torch.stack(scores).mean() * 0.15 * min(1, step / 300),
        }
        yield "network.refiner", losses

        # The critic's fakes are made from real photos, where nothing else says what a face is.
        fake = self.critic(view[n:].detach(), [f[n:].detach() for f in features[:3]])
        photos = augment.to_batch([self._frontal(rng) for _ in range(n)])
        real = self.critic(photos, self._features(photos))
        hinges = [F.relu(1 + s).mean() for s in fake] + [F.relu(1 - s).mean() for s in real]
        yield "critic", {"critic": torch.stack(hinges).mean()}

    def sheet(self) -> np.ndarray:
        return augment.to_sheet(self.inputs, *self._last, across=2)

    def _features(self, view: Tensor) -> list[Tensor]:
        grid = self.face_grid.expand(len(view), -1, -1, -1)
        face = F.grid_sample(view, grid, align_corners=False)
        return self.recogniser.features(face.contiguous(memory_format=torch.channels_last))

    def _profiled(self, rng: Rng) -> Sample:
        sample = self.faces.profiled(rng, new_backdrop=False)
        return Sample(
            sample.crop,
            *sample.subject.frontal(),
            profiler.true_flow(sample.subject, sample.vertices)[:2],
        )

    def _studio(self, rng: Rng) -> Sample:
        photo, front = pick(rng, self.pairs)
        landmarks = landmarks_of(photo.faces[0])
        mirror = bool(geometry.looks_left(landmarks))
        crop_map = turned.jittered(rng, GENERATOR_CROP.maps(landmarks, mirror))
        crop = augment.cut(photo.pixels, crop_map, GENERATOR_CROP.size)
        return Sample(crop, *self.faces.subject(front, mirror).frontal(), np.zeros(0))

    def _wild(self, rng: Rng) -> Sample:
        photos = self.faces.profiles if rng.random() < 0.3 else pick(rng, self.faces.bands)
        crop = self.faces.real(rng, pick(rng, photos), new_backdrop=False).crop
        own = crop[:, VIEW_LEFT : VIEW_LEFT + VIEW.size[0]]
        return Sample(crop, own, np.zeros(VIEW.size, bool), np.zeros(0))

    def _frontal(self, rng: Rng) -> np.ndarray:
        view, _ = self.faces.subject(pick(rng, self.whole), rng.random() < 0.5).frontal()
        return augment.recolour(view, augment.colours(rng, 0.6))


def _varied(rng: Rng, sample: Sample) -> Sample:
    change = augment.colours(rng, 0.6)
    crop = turned.tight(rng, sample.crop) if rng.random() < 0.1 else sample.crop
    return sample._replace(
        crop=augment.recolour(crop, change), target=augment.recolour(sample.target, change)
    )


def _holds_view(photo: Photo) -> bool:
    corners = np.array([[8, 6], [120, 6], [8, 122], [120, 122]])
    spots = geometry.apply(VIEW.maps(landmarks_of(photo.faces[0])), corners)
    return bool((spots >= 0).all() and (spots <= photo.size).all())

"""The generator's first half learns pose, shape, flow and visibility from 3D face meshes.

No image loss reaches it: given one, it learns to copy a profile instead of turning it.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from onnx import numpy_helper
from torch.nn import functional as F

from ccfftool.ops.geometry import VIEW

from ..data import augment, batches, turned
from ..data.augment import Rng, pick
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..engine.recipe import Recipe, TrainSettings, Update
from ..export.model_folder import load_weights, placement, stored_weights
from ..networks import canvas
from ..networks.canvas import CANVAS, OUTSIDE
from ..networks.flow import FLOW_SIDE
from ..networks.generator import Generator

CARD = {
    "role": "generator",
    "input": placement(CANVAS) | {"face_right": True, "fill": OUTSIDE},
    "output": placement(VIEW),
}


def has_completion(folder: Path) -> bool:
    """Whether the folder holds a completion that has been trained. A flow run holds a new one."""
    place = stored_weights(folder).get("completion.place")
    return place is not None and bool(numpy_helper.to_array(place).any())


def start_generator(network: Generator, folder: Path) -> None:
    """Take the folder's flow, and the rest too if it has this kind of generator."""
    stored = stored_weights(folder)

    def wanted(name: str) -> bool:
        if name.startswith("flow.shape."):  # release 0.2.0's flow has none
            return name in stored
        return name.startswith("flow.") or "completion.place" in stored

    load_weights(network, folder, wanted)


class FlowRecipe(Recipe):
    steps, batch, uses = 4_800, 48, 3
    outputs, card = Generator.OUTPUTS, CARD
    network: Generator

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        self.rates = {"network.flow": 3e-3}
        self.network, self.faces = Generator(), turned.TurnedFaces(data)

    def start_from(self, folder: Path) -> None:
        start_generator(self.network, folder)

    def samples(self, rng: Rng, rows: int) -> Samples:
        return stacked(self._sample(rng) for _ in range(rows))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        crops, inside, truth, poses, shapes = batch
        self.inputs = canvas.marked(batches.pictures(crops), inside[:, None])
        got = self.network.flow(batches.relit(self.network.small(self.inputs).picture))
        self._last = got.flow[:24].detach(), truth[:24, :2], got.visible[:24].detach()

        wanted, seen, face = truth[:, :2], truth[:, 2:3], truth[:, 3:]
        weight = (0.15 + seen) * (0.25 + face)
        weight, error = weight / weight.mean(), got.flow - wanted
        # An error that varies from cell to cell shows as ripples, so it costs extra.
        ripples = [
            (error.diff(dim=axis).abs() * weight.narrow(axis, 1, FLOW_SIDE - 1)).mean()
            for axis in (2, 3)
        ]
        yield "network.flow", {
            "flow": (error.abs() * weight).mean(),
            "rough": ((got.rough - wanted).abs() * weight).mean(),
            "ripple": torch.stack(ripples).sum() * 0.5,
            "visible": F.binary_cross_entropy_with_logits(got.visible, seen) * 2,
            "pose": F.l1_loss(got.pose, poses) * 0.1,
            "shape": F.l1_loss(got.shape, shapes),
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        crop, (flow, wanted, visible) = self.inputs[:24].clamp(min=-1), self._last
        warp = self.network.warp
        seen = warp.enlarged(visible.sigmoid()).expand(-1, 3, -1, -1) * 2 - 1
        return batches.sheet(canvas.in_view(crop), warp(crop, wanted), warp(crop, flow), seen)

    def _sample(self, rng: Rng) -> Samples:
        faces = self.faces
        photo = pick(
            rng, faces.profiles if (profile := rng.random() < 0.2) else pick(rng, faces.bands)
        )
        if rng.random() < 0.45:
            sample = faces.profiled(rng, photo, new_backdrop=rng.random() < 0.5)
        else:
            sample = faces.real(rng, photo, new_backdrop=profile and rng.random() < 0.5)
        crop, inside = sample.crop, sample.inside
        if rng.random() < 0.2:
            inside = inside * turned.tight(rng)
        if rng.random() < 0.15:
            crop = augment.occlude(
                rng, crop, rng.uniform((40, 50), (130, 160)), rng.uniform(15, 40), faces.scenes
            )
        if rng.random() < 0.2:
            crop = augment.degrade(rng, crop, 4)
        crop = augment.recolour(crop, augment.colours(rng, 1.1))
        shape = sample.subject.shape - faces.head.mean
        return crop, inside, turned.true_flow(sample), sample.pose, shape

"""The generator's first half learns pose, flow and visibility from 3D face meshes.

No image loss reaches it: given one, it learns to copy a profile instead of turning it.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional as F

from ccfftool.geometry import VIEW

from .. import augment, networks, profiler, turned
from ..augment import Rng, pick
from ..dataset import TrainingSet
from ..export import placement
from ..networks import GENERATOR_CROP
from ..trainer import Losses, Recipe, Settings


class FlowRecipe(Recipe):
    steps, batch = 4_800, 48
    rates: ClassVar = {"network.flow": 3e-3}
    outputs: ClassVar = ["view", "pose"]
    card: ClassVar[dict[str, Any]] = {
        "role": "generator",
        "input": placement(GENERATOR_CROP) | {"face_right": True},
        "output": placement(VIEW),
    }
    network: networks.Generator

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__(data, settings)
        self.network, self.faces = networks.Generator(), turned.TurnedFaces(data)

    def updates(self, rng: Rng, step: int) -> Iterator[tuple[str, Losses]]:
        crops, truths, poses = zip(*(self._sample(rng) for _ in range(self.batch)), strict=True)
        crop, truth = augment.to_batch(crops), torch.from_numpy(np.stack(truths))
        flow, visible, pose, rough = self.network.flow(crop)
        self.inputs = crop
        self._last = flow[:24].detach(), truth[:24, :2], visible[:24].detach()

        wanted, seen, face = truth[:, :2], truth[:, 2:3], truth[:, 3:]
        weight = (0.15 + seen) * (0.25 + face)
        weight, error = weight / weight.mean(), flow - wanted
        # An error that varies from cell to cell shows as ripples, so it costs extra.
        ripple = sum(
            (error.diff(dim=axis).abs() * weight.narrow(axis, 1, networks.FLOW_SIDE - 1)).mean()
            for axis in (2, 3)
        )
        yield "network.flow", {
            "flow": (error.abs() * weight).mean(),
            "rough": ((rough - wanted).abs() * weight).mean(),
            "ripple": torch.as_tensor(ripple) * 0.5,
            "visible": F.binary_cross_entropy_with_logits(visible, seen) * 2,
            "pose": F.l1_loss(pose, torch.from_numpy(np.stack(poses)).float()) * 0.1,
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        crop, (flow, wanted, visible) = self.inputs[:24], self._last
        seen = self.network.enlarge(visible.sigmoid()).expand(-1, 3, -1, -1) * 2 - 1
        warp = self.network.warp
        return augment.to_sheet(crop, warp(crop, wanted), warp(crop, flow), seen)

    def _sample(self, rng: Rng) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        kind, faces = rng.random(), self.faces
        if kind < 0.35:
            sample = faces.profiled(rng, new_backdrop=rng.random() < 0.6)
        elif kind < 0.53:
            sample = faces.real(rng, pick(rng, faces.profiles), new_backdrop=rng.random() < 0.5)
        else:
            sample = faces.real(rng, pick(rng, pick(rng, faces.bands)), new_backdrop=False)
        crop = turned.tight(rng, sample.crop) if rng.random() < 0.2 else sample.crop
        if rng.random() < 0.2:
            crop = augment.degrade(rng, crop, 4)
        crop = augment.recolour(crop, augment.colours(rng, 1.2))
        return crop, profiler.true_flow(sample.subject, sample.vertices), sample.pose

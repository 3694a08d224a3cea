"""CCFF-GAN: two generators and one discriminator, trained by the paper's Algorithm 1."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ccfftool.errors import CcffError
from ccfftool.models.cards import ROTATOR

from ..data import batches
from ..data.augment import Rng
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.pairs import FacePairs
from ..engine import checkpoint
from ..engine.optimizer import Adam, Optimizer
from ..engine.recipe import Losses, Recipe, TrainSettings, Update, kept_losses
from ..export import model_folder
from ..networks.backbones import FACE_96
from ..papers import ccff_losses as losses
from ..papers.ccff_networks import Discriminator, Generator, ToFront, ToPose, pose_code
from ..recognisers import Recogniser

PLACE = model_folder.placement(FACE_96)


class CcffGanRecipe(Recipe):
    """Half of a batch is paired, and half is not."""

    steps, batch, per_row, quantized, outputs = 40_000, 4, 2, False, ("view",)
    defaults: ClassVar[dict[str, Any]] = {
        "width": 64,
        "rate": 1e-4,
        "recogniser": "builtin",
        "without": (),
        "paired_only": False,
        "pose_code": "bins",
    }
    network: ToFront

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        o = self.options
        self.paired_only, self.continuous = o["paired_only"], o["pose_code"] == "continuous"
        self.weights = kept_losses(losses.WEIGHTS, o["without"])
        if self.paired_only:
            self.weights.pop("cc", None)  # it needs G_FN and unpaired faces
        if not self.weights:
            raise CcffError("no loss is left to train with")
        self.card = {
            "role": "generator",
            "method": settings.method,
            "input": PLACE,
            "output": PLACE,
        }
        self.faces = FacePairs(data, FACE_96)
        self.recogniser = Recogniser(o["recogniser"], FACE_96, settings.small_embedder)
        self.network, self.discriminator = ToFront(Generator(o["width"])), Discriminator(o["width"])
        self.rates = {"network": o["rate"], "discriminator": o["rate"]}
        if not self.paired_only:
            self.to_pose, self.rates["to_pose"] = Generator(o["width"]), o["rate"]

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Adam(part)

    def rate(self, name: str, step: int) -> float:
        return self.rates[name]

    def samples(self, rng: Rng, rows: int) -> Samples:
        def row() -> Samples:
            x, y = self.faces.pair(rng)
            wild = (
                self.faces.pair(rng)
                if self.paired_only
                else (self.faces.turned(rng), self.faces.frontal(rng))
            )
            return stacked((a.crop, b.crop, a.mesh.pose[0]) for a, b in ((x, y), wild))

        return stacked(row() for _ in range(rows))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        turned, frontal, yaw = (part.transpose(0, 1).flatten(0, 1) for part in batch)
        x, y = batches.pictures(turned), batches.pictures(frontal)
        cx, cy = pose_code(yaw, self.continuous), pose_code(yaw * 0)
        paired = len(x) if self.paired_only else len(x) // 2
        to_front = self.network.generator
        self.inputs, self._shown = x, [x, y]

        # D on dis_F, then G_NF on pair_F + cc_N + adv_F + ip_F.
        back = None if self.paired_only else self.to_pose
        yield from self._turn(
            "network", ("F", "N"), to_front(x, cy), (x, cx), (y, cy), paired, back
        )
        if not self.paired_only:
            # D on dis_N, then G_FN on pair_N + cc_F + adv_N + ip_N.
            yield from self._turn(
                "to_pose", ("N", "F"), self.to_pose(y, cx), (y, cy), (x, cx), paired, to_front
            )

    def _turn(
        self,
        generator: str,
        forms: tuple[str, str],
        generated: Tensor,
        source: tuple[Tensor, Tensor],
        goal: tuple[Tensor, Tensor],
        paired: int,
        back: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> Iterator[Update]:
        """Half of Algorithm 1. `source` and `goal` are real pictures, with their pose codes."""
        (given, given_code), (real, code), (form, cycle_form) = source, goal, forms
        self._shown.append(generated.detach())
        terms: Losses = {}
        if "adv" in self.weights:
            scores = self.discriminator(torch.cat([real, generated.detach()]), code.repeat(2, 1))
            yield "discriminator", {f"dis_{form}": losses.discriminator(*scores.chunk(2))}
            terms["adv"] = losses.adversarial(self.discriminator(generated, code))
        wanted = self.recogniser(given)
        if "pair" in self.weights:
            terms["pair"] = losses.pair(generated[:paired], real[:paired])
        if "ip" in self.weights:
            terms["ip"] = losses.identity(self.recogniser(generated)[-1], wanted[-1])
        if "cc" in self.weights and back:
            returned = back(generated[paired:], given_code[paired:])
            terms["cc"] = losses.cycle(self.recogniser(returned)[2], wanted[2][paired:])
        yield generator, {
            f"{name}_{cycle_form if name == 'cc' else form}": loss * self.weights[name]
            for name, loss in terms.items()
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        """Each turned face and G_NF's picture of it, then each frontal and G_FN's."""
        x, y, *generated = (part[:16] for part in self._shown)
        return batches.sheet(x, generated[0], y, *generated[1:], across=2)

    def start_from(self, folder: Path) -> None:
        checkpoint.load_networks(self, [*self.rates], folder)

    def export(self, run: Path) -> None:
        super().export(run)
        if not self.paired_only:
            network, card = ToPose(self.to_pose, self.continuous), self.card | {"role": ROTATOR}
            model_folder.export(network, self.outputs, card, run / ROTATOR, planes=4)

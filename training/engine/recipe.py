"""What a training method tells the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ccfftool.errors import CcffError

from ..data.batches import Batch, Samples
from ..data.dataset import TrainingSet
from ..export import model_folder
from .optimizer import Muon, Optimizer

Losses = dict[str, Tensor]
Update = tuple[str | tuple[str, ...], Losses]  # the submodules to move, and the losses to descend


@dataclass(frozen=True)
class TrainSettings:
    method: str
    data: Path
    steps: int | None = None  # None is the recipe's own number, as is a batch of None
    batch: int | None = None  # for each process
    seed: int = 0
    init: Path | None = None  # a finished run to start from
    teacher: Path | None = None  # the recogniser, for the built-in recipes that have one
    save_every: int = 250
    device: str = "auto"
    workers: int | None = None  # processes that make samples
    options: dict[str, Any] = field(default_factory=dict)  # changes to the recipe's `defaults`
    small_embedder: bool = False  # the run's checkpoint holds a networks.SmallEmbedder


class Recipe(nn.Module, ABC):
    """What to train. Its parameters and buffers are all the state that a checkpoint needs."""

    steps: int
    batch: int
    defaults: ClassVar[dict[str, Any]] = {}
    rates: dict[str, float]  # the peak learning rate of each trained submodule
    per_row: ClassVar[int] = 1  # how many of a batch's samples one row holds
    uses: ClassVar[int] = 1  # how often a row is trained on, where making one costs much
    window: ClassVar[int] = 32  # the steps over which those uses are spread
    replayable: ClassVar[bool] = True  # whether a CUDA graph may stand in for many steps
    quantized: ClassVar[bool] = True
    outputs: Sequence[str]
    card: dict[str, Any]
    network: nn.Module  # what is exported
    inputs: Tensor  # what the network was given in the last step

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__()
        for name in settings.options.keys() - self.defaults.keys():
            raise CcffError(f"{settings.method} has no --{name.replace('_', '-')} setting")
        self.options = self.defaults | settings.options
        self.steps, self.batch = settings.steps or self.steps, settings.batch or self.batch

    @abstractmethod
    def samples(self, rng: np.random.Generator, rows: int) -> Samples:
        """New rows, as a function of `rng` alone. This may run in another process."""

    def labelled(self, batch: Batch) -> Batch:
        """New rows, once on the device, with whatever a teacher adds."""
        return batch

    @abstractmethod
    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        """One step. Each update is applied before the next is asked for."""

    @abstractmethod
    def sheet(self) -> np.ndarray:
        """An RGB picture of the last step's samples."""

    def optimizer(self, part: nn.Module) -> Optimizer:
        return Muon(part)

    def rate(self, name: str, step: int) -> float:
        return self.rates[name] * min((step + 1) / 50, 1, (self.steps - step) / (0.7 * self.steps))

    def start_from(self, folder: Path) -> None:
        model_folder.load_weights(self.network, folder)

    def export(self, run: Path) -> None:
        model_folder.export(self.network, self.outputs, self.card, run)

    def finish(self, run: Path) -> None:
        """The last export, which may do what is too slow to do on the way."""
        self.export(run)


def kept_losses(weights: dict[str, float], without: Sequence[str]) -> dict[str, float]:
    for name in set(without) - weights.keys():
        raise CcffError(f"--without takes some of {', '.join(weights)}, not {name}")
    return {name: weight for name, weight in weights.items() if name not in without}

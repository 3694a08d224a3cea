"""The one training loop: seeded, in mixed precision, and exactly resumable."""

import json
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ccfftool.errors import CcffError
from ccfftool.files import atomic

from .dataset import TrainingSet
from .export import export, load_weights
from .optimizer import Optimizer
from .quantize import quantize

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"
Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    method: str
    data: Path
    steps: int | None = None  # None is the recipe's own number, as is a batch of None
    batch: int | None = None
    seed: int = 0
    init: Path | None = None  # a model folder to start from
    teacher: Path | None = None  # the recogniser, for recipes that have one
    save_every: int = 250


class Recipe(nn.Module, ABC):
    """What to train. Its parameters and buffers are all the state that a checkpoint needs."""

    steps: ClassVar[int]
    batch: int
    rates: ClassVar[dict[str, float]]  # the peak learning rate of each trained submodule
    outputs: ClassVar[list[str]]
    card: ClassVar[dict[str, Any]]
    network: nn.Module  # what is exported
    inputs: Tensor  # what the network was given in the last step

    def __init__(self, data: TrainingSet, settings: Settings) -> None:
        super().__init__()
        self.batch = settings.batch or self.batch

    @abstractmethod
    def updates(self, rng: np.random.Generator, step: int) -> Iterator[tuple[str, Losses]]:
        """One step: each submodule to update, in turn, with the losses to descend."""

    def sheet(self) -> np.ndarray | None:
        """An RGB picture of the last step's samples."""
        return None


def train(kind: type[Recipe], settings: Settings, run: Path) -> None:
    """Train into the folder `run`, going on from its checkpoint if it has one."""
    checkpoint, steps = run / CHECKPOINT, settings.steps or kind.steps
    if not checkpoint.exists() and run.exists() and any(run.glob("[!.]*")):
        raise CcffError(f"{run} holds other files: train into a new folder")
    torch.manual_seed(settings.seed)
    recipe = kind(TrainingSet.load(settings.data), settings)
    if settings.init:
        load_weights(recipe.network, settings.init)
    recipe.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizers = {n: Optimizer(recipe.get_submodule(n), rate) for n, rate in kind.rates.items()}
    facts = {"format": FORMAT, "method": settings.method, "seed": settings.seed}
    facts["batch"] = recipe.batch
    run.mkdir(parents=True, exist_ok=True)
    first = _restore(checkpoint, facts, recipe, optimizers) if checkpoint.exists() else 0

    # Without native bfloat16, mixed precision is slower than none.
    mixed = torch.cpu._is_avx512_bf16_supported()
    history, since = defaultdict(list), time.monotonic()
    for step in range(first, steps):
        share = min((step + 1) / 50, 1, (steps - step) / (0.7 * steps))
        updates = recipe.updates(np.random.default_rng([settings.seed, step]), step)
        while True:
            with torch.autocast("cpu", enabled=mixed):
                name, losses = next(updates, ("", {}))
            if not name:
                break
            total = torch.stack(list(losses.values())).sum()
            if not total.isfinite():
                raise CcffError(f"the loss is not finite at step {step}; {checkpoint} is intact")
            optimizers[name].step(total, share)
            for key, loss in losses.items():
                history[key].append(loss.item())

        if (done := step + 1) % settings.save_every == 0 or done == steps:
            _save(checkpoint, facts | {"step": done}, recipe, optimizers)
            entry = {"step": done, "seconds": round(time.monotonic() - since, 1)}
            entry |= {key: round(float(np.mean(values)), 4) for key, values in history.items()}
            _report(run, entry, recipe.sheet())
            history, since = defaultdict(list), time.monotonic()
    export(recipe.network, kind.outputs, kind.card, run)
    quantize(run, _calibration(recipe, settings.seed, steps))


def _calibration(recipe: Recipe, seed: int, step: int) -> Iterator[np.ndarray]:
    for number in range(6):
        with torch.no_grad():
            next(recipe.updates(np.random.default_rng([seed, step + number]), step))
        yield recipe.inputs[:32].contiguous().numpy()


def _report(run: Path, entry: dict[str, float], sheet: np.ndarray | None) -> None:
    print(*(f"{key} {value}" for key, value in entry.items()), sep="  ", file=sys.stderr)
    with (run / "log.jsonl").open("a") as log:
        print(json.dumps(entry), file=log)
    if sheet is not None:
        cv2.imencode(".png", sheet[..., ::-1])[1].tofile(run / "samples.png")


def _save(
    path: Path, facts: dict[str, Any], recipe: Recipe, optimizers: dict[str, Optimizer]
) -> None:
    groups = {"state": recipe.state_dict()} | {n: o.tensors() for n, o in optimizers.items()}
    tensors = {f"{g}/{k}": v.contiguous() for g, group in groups.items() for k, v in group.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CcffError(f"the weights are not finite at step {facts['step']}; {path} is intact")
    with atomic(path) as draft:
        save_file(tensors, draft, {"run": json.dumps(facts)})


def _restore(
    path: Path, facts: dict[str, Any], recipe: Recipe, optimizers: dict[str, Optimizer]
) -> int:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        saved = json.loads(file.metadata()["run"])
        for name, value in facts.items():
            if saved[name] != value:
                raise CcffError(f"{path.parent} was begun with {name} {saved[name]}, not {value}")
        for key in file.keys():  # noqa: SIM118 (it is not iterable)
            group, name = key.split("/")
            groups[group][name] = file.get_tensor(key)
    recipe.load_state_dict(groups["state"])
    for name, optimizer in optimizers.items():
        optimizer.restore(groups[name])
    return saved["step"]

"""The one training loop: seeded, in mixed precision, and exactly resumable."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ccfftool.errors import CcffError
from ccfftool.scheduling import cores

from ..data.batches import Batch
from ..data.dataset import TrainingSet
from ..export.quantize import quantize
from . import checkpoint
from .distributed import ProcessGroup, process_group
from .loader import load_batches
from .logger import Logger
from .recipe import Recipe, TrainSettings
from .train_step import TrainStep

CHECK_EVERY = 25  # steps: reading a loss waits for the device
EXPORT_SECONDS = 600


def train(kind: type[Recipe], settings: TrainSettings, run: Path) -> None:
    """Train into the folder `run`, going on from its checkpoint if it has one."""
    path = run / checkpoint.FILE
    if run.is_file() or (not path.exists() and any(run.glob("[!.]*"))):
        raise CcffError(f"{run} holds other files: train into a new folder")
    with process_group(settings.device) as group, ExitStack() as stack:
        torch.manual_seed(settings.seed)
        settings = replace(settings, small_embedder=checkpoint.holds_small_embedder(run))
        recipe = kind(TrainingSet.load(settings.data), settings)
        if settings.init and not path.exists():
            recipe.start_from(settings.init)
        recipe.to(group.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizers = {name: recipe.optimizer(recipe.get_submodule(name)) for name in recipe.rates}
        facts = {"method": settings.method, "seed": settings.seed, "batch": recipe.batch}
        facts |= {key: _plain(value) for key, value in recipe.options.items()}
        first = checkpoint.restore(path, facts, recipe, optimizers) if path.exists() else 0
        group.broadcast_buffers(recipe)  # no process writes until all have read

        logger = None
        if group.rank == 0:
            stack.enter_context(_claimed(run))
            if not path.exists():
                checkpoint.save(path, facts | {"step": 0}, recipe, optimizers)
            logger = stack.enter_context(closing(Logger(run, first)))
        workers = _spare_cores(group) if settings.workers is None else settings.workers
        batches = load_batches(recipe, group, settings.seed, first, workers)
        train_step, unread, exported = TrainStep(recipe, optimizers, group), [], time.monotonic()
        step = first
        while step < recipe.steps:
            batch = next(batches)
            torch.manual_seed(
                np.random.default_rng([settings.seed, group.rank, step]).integers(2**62)
            )
            due = (step + 1) % settings.save_every == 0 or step + 1 >= recipe.steps
            unread.append((step, *train_step(batch, step, shares=due)))
            step += 1
            if due or step % CHECK_EVERY == 0:
                _read(unread, group, logger, path)
            if due:
                group.broadcast_buffers(recipe)
            if due and logger:
                checkpoint.save(path, facts | {"step": step}, recipe, optimizers)
                logger.report(step, recipe.sheet())
                if time.monotonic() - exported > EXPORT_SECONDS:
                    recipe.export(run)
                    exported = time.monotonic()
        if logger:
            finish(recipe, batches, run)


def finish(recipe: Recipe, batches: Iterator[Batch], run: Path) -> None:
    """Make the run a model folder."""
    recipe.finish(run)
    if recipe.quantized:
        quantize(run, _calibration(recipe, batches))


def _read(
    unread: list[tuple[int, list[str], Tensor]],
    group: ProcessGroup,
    logger: Logger | None,
    path: Path,
) -> None:
    group.average([values for *_, values in unread])
    for step, names, values in unread:
        if not values.isfinite().all():
            raise CcffError(f"the loss is not finite at step {step}; {path} is intact")
        if logger:
            logger.note(names, values.tolist())
    unread.clear()


def _calibration(recipe: Recipe, batches: Iterator[Batch]) -> Iterator[np.ndarray]:
    for batch in islice(batches, 6):
        with torch.no_grad():
            next(recipe.updates(batch, recipe.steps))
        inputs = recipe.inputs
        yield inputs[:: -(-len(inputs) // 32)].contiguous().cpu().numpy()


def _claimed(run: Path) -> FileLock:
    try:
        run.mkdir(parents=True, exist_ok=True)
        return FileLock(run / ".lock").acquire(blocking=False)  # type: ignore[return-value]
    except Timeout as error:
        raise CcffError(f"another process is already training into {run}") from error
    except OSError as error:
        raise CcffError(f"cannot write to {run}: {error.strerror}") from error


def _spare_cores(group: ProcessGroup) -> int:
    """On a CPU the networks use every core, and on a GPU one."""
    return 0 if group.device.type == "cpu" else cores() // int(os.getenv("LOCAL_WORLD_SIZE", 1)) - 1


def _plain(option: object) -> object:
    """A run may move to another machine, so a path counts by its name."""
    return option.name if isinstance(option, Path) else option

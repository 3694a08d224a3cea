"""A run's checkpoint: the recipe's state, each optimiser's, and the settings that it began with."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ccfftool.errors import CcffError
from ccfftool.files import atomic

from . import migration
from .optimizer import Optimizer

FORMAT = 2
FILE = "checkpoint.safetensors"


def save(
    path: Path, facts: dict[str, Any], recipe: nn.Module, optimizers: dict[str, Optimizer]
) -> None:
    groups = {"state": recipe.state_dict()} | {n: o.tensors() for n, o in optimizers.items()}
    tensors = {
        f"{g}/{k}": v.cpu().contiguous() for g, group in groups.items() for k, v in group.items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CcffError(f"the weights are not finite at step {facts['step']}; {path} is intact")
    with atomic(path) as draft:
        save_file(tensors, draft, {"run": json.dumps({"format": FORMAT} | facts)})


def read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()["run"])
            for key in file.keys():  # noqa: SIM118 (it is not iterable)
                group, name = key.split("/")
                groups[group][name] = file.get_tensor(key)
    except (SafetensorError, OSError) as error:
        raise CcffError(f"cannot read the checkpoint {path}: {error}") from error
    if facts["format"] not in (1, FORMAT):
        raise CcffError(f"{path} has format {facts['format']}; this release reads 1 and {FORMAT}")
    return facts, groups


def holds_small_embedder(run: Path) -> bool:
    """A run goes on with the embedder that it began with, whichever is built in today."""
    state = read(run / FILE)[1]["state"] if (run / FILE).exists() else {}
    return any(k.endswith("project.1.weight") and v.shape == (256, 3072) for k, v in state.items())


def restore(
    path: Path, facts: dict[str, Any], recipe: nn.Module, optimizers: dict[str, Optimizer]
) -> int:
    """Load the checkpoint, and return its step."""
    saved, groups = read(path)
    for name, value in json.loads(json.dumps(facts)).items():
        if saved.get(name, value) != value:
            setting = name.replace("_", "-")
            raise CcffError(f"{path.parent} was begun with {setting} {saved[name]}, not {value}")
    if saved["format"] == 1:
        migration.from_format_1(path, saved, groups, recipe)
    load_state(recipe, groups["state"], path)
    for name, optimizer in optimizers.items():
        optimizer.restore(groups[name])
    return saved["step"]


def load_state(module: nn.Module, stored: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(stored)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise CcffError(f"{path} holds other networks than these settings make: {cause}") from error


def load_networks(recipe: nn.Module, names: list[str], run: Path) -> None:
    """Take these submodules from another run's checkpoint."""
    state = read(run / FILE)[1]["state"]
    for name in names:
        own = {k.removeprefix(f"{name}."): v for k, v in state.items() if k.startswith(f"{name}.")}
        load_state(recipe.get_submodule(name), own, run)

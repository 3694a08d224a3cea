"""Brings a checkpoint of format 1 up to format 2."""

import re
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ccfftool.files import atomic
from ccfftool.models.cards import CARD, GRAPH, INT8_GRAPH

Groups = dict[str, dict[str, Tensor]]
FOLDER = "format-1"  # in a run: what it held before, where that cannot all be carried over
_ADDED = re.compile(r"(adapters|network\.(flow\.shape|matte|completion))\.")


def from_format_1(path: Path, facts: dict[str, Any], groups: Groups, recipe: nn.Module) -> None:
    """Changes `facts` and `groups`. The parts that they lack start as `recipe` has them.

    Format 1's generator had a refiner where there is now a completion. Only its flow carries over.
    """
    fresh, stored = recipe.state_dict(), groups["state"]
    if facts["method"] in ("flow", "generator"):
        _set_aside(path)
        stored = {k: v for k, v in stored.items() if k.startswith("network.flow.")}
    if facts["method"] == "generator":
        groups.clear()
        facts["step"] = 0
    else:
        fresh = {name: value for name, value in fresh.items() if _ADDED.match(name)}
    groups["state"] = fresh | stored


def _set_aside(path: Path) -> None:
    (kept := path.with_name(FOLDER)).mkdir(exist_ok=True)
    for name in (CARD, GRAPH, INT8_GRAPH, path.name):
        if path.with_name(name).exists() and not (kept / name).exists():
            with atomic(kept / name) as draft:
                shutil.copyfile(path.with_name(name), draft)

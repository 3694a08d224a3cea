"""Finds a model by the name that the user gave, and reads its card. See docs/models.md."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import CcffError
from ..files import sha256
from ..ops.geometry import ARCFACE, VIEW, Template
from ..ops.kernels import RAW, Normalization
from . import hub

FORMAT = 1
BUILTIN = Path(__file__).parents[1] / "builtin"
GRAPH, INT8_GRAPH, CARD = "model.onnx", "model.int8.onnx", "card.json"
ROTATOR = "rotator"  # the role of a frontal-to-turned generator, and its folder in a run
Role = Literal["detector", "generator", "embedder"]


@dataclass(frozen=True)
class Convention:
    """What a graph expects. Cards hold this under `input` and `output`."""

    norm: Normalization
    template: Template = VIEW  # where the face sits in the input; detectors have none
    face_right: bool = False  # faces that look left are mirrored on the way in and out
    fill: float | None = None  # the grey level past a photo's edge. With None, the edge repeats
    view: Template = VIEW  # where the face sits in a generator's output
    layout: str = "dense"  # how a detector's outputs are read
    threshold: float | None = None  # the least score of a detector's faces, if not its layout's
    proposal_threshold: float | None = None  # the least that earns a second look


@dataclass(frozen=True)
class Model:
    role: str
    graph: Path
    convention: Convention
    int8: Path | None = None  # the same network, quantized

    def digest(self) -> str:
        """Changes when the weights or the convention do, but not with the card's prose."""
        c = self.convention
        facts = [sha256(self.graph), c.norm.mean, c.norm.std, c.norm.bgr, c.face_right, c.layout]
        facts += [c.template.size, c.template.points, c.view.size, c.view.points]
        facts += [self.int8 and sha256(self.int8), *[c.threshold] * bool(c.threshold)]
        facts += [["proposals", c.proposal_threshold]] * bool(c.proposal_threshold)
        facts += [["fill", c.fill]] * (c.fill is not None)
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def find(role: Role, name: str | os.PathLike[str]) -> Model:
    match role, name:
        # With no detector or generator, the built-in one still gives the landmarks or the pose.
        case (_, "builtin") | ("detector" | "generator", "none"):
            return _read_folder(role, BUILTIN / role)
        case "detector", "yunet":
            return Model(role, hub.fetch("yunet"), Convention(RAW, layout="yunet"))
        case "embedder", "sface":
            return Model(role, hub.fetch("sface"), Convention(RAW, ARCFACE))
    path = Path(name)
    if role == "embedder" and path.suffix.lower() == ".onnx" and path.is_file():
        return Model(role, path, Convention(_insightface_norm(path), ARCFACE))
    if (path / CARD).is_file():
        return _read_folder(role, path)
    others = {"detector": "yunet, none, ", "generator": "none, "}.get(
        role, "sface, an .onnx file, "
    )
    raise CcffError(f"no {role} at {path}: give builtin, {others}or a folder that holds {CARD}")


def is_builtin(role: str, digest: str) -> bool:
    """Whether this is the digest of the built-in model, in this release or an earlier one."""
    earlier = json.loads((BUILTIN / role / CARD).read_bytes()).get("replaces", [])
    return digest in earlier or digest == _read_folder(role, BUILTIN / role).digest()


def _insightface_norm(graph: Path) -> Normalization:
    """InsightFace's rule, by the names of the first eight nodes, for who normalises the pixels."""
    from .graphs import read  # onnx is slow to import

    names = [node.name for node in read(graph).graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
    return RAW if subtracts and multiplies else Normalization()


def find_rotator(run: Path) -> Model:
    if not (run / ROTATOR / CARD).is_file():
        raise CcffError(f"{run} has no frontal-to-turned generator: give a ccff-gan run")
    return _read_folder(ROTATOR, run / ROTATOR)


def _read_folder(role: str, folder: Path) -> Model:
    try:
        card = json.loads((folder / CARD).read_bytes())
        if card["format"] != FORMAT:
            raise ValueError(f"it has format {card['format']}, and this release reads {FORMAT}")
        if card["role"] != role:
            raise ValueError(f"its role is {card['role']}")
        if not (folder / GRAPH).is_file():
            raise ValueError(f"it has no {GRAPH}")
        int8 = folder / INT8_GRAPH
        return Model(
            role, folder / GRAPH, _convention(role, card), int8 if int8.is_file() else None
        )
    except KeyError as error:
        raise CcffError(f"{folder / CARD} lacks the entry {error}") from error
    except (ValueError, TypeError, OSError) as error:
        raise CcffError(f"cannot use {folder} as the {role}: {error}") from error


def _convention(role: str, card: dict[str, Any]) -> Convention:
    given = card["input"]
    mean, std = (tuple(float(value) for value in given[key]) for key in ("mean", "std"))
    if len(mean) != 3 or len(std) != 3 or 0 in std or given["channels"] not in ("rgb", "bgr"):
        raise ValueError("mean and std need three values each, and channels is rgb or bgr")
    norm = Normalization(mean, std, given["channels"] == "bgr")
    if role == "detector":
        if card["output"]["layout"] not in ("dense", "yunet"):
            raise ValueError("layout is dense or yunet")
        given = {key: card["output"].get(key) for key in ("threshold", "proposal_threshold")}
        for key, least in given.items():
            if least is not None and not 0 < least < 1:
                raise ValueError(f"{key} is between 0 and 1")
        return Convention(norm, layout=card["output"]["layout"], **given)
    view = _template(card["output"]) if role != "embedder" else VIEW
    fill = float(given["fill"]) if "fill" in given and role == "generator" else None
    return Convention(norm, _template(given), bool(given.get("face_right")), fill, view)


def _template(entry: dict[str, Any]) -> Template:
    width, height = entry["size"]
    points = tuple((float(x), float(y)) for x, y in entry["points"])
    if len(points) not in (2, 5) or len(set(points)) < 2:
        raise ValueError("points holds two or five different [x, y] pairs")
    return Template((int(width), int(height)), points)

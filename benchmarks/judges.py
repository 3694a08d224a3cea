"""Makes model folders of the outside judges, for `ccfftool evaluate`. Neither is in any loss."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import typer

from ccfftool.ops.geometry import ARCFACE, midpoints


def main(models: Path, out: Path) -> None:
    """MODELS holds edgeface-xs.onnx and yunet_n_dynamic.onnx, which take RGB of 0 to 255."""
    raw = {"channels": "rgb", "mean": [0, 0, 0], "std": [1, 1, 1]}
    # ArcFace's template by its two midpoints, which hold on profiles too.
    crop = {"size": ARCFACE.size, "points": midpoints(np.array(ARCFACE.points)).tolist()}
    cards: dict[tuple[str, str], dict[str, Any]] = {
        ("edgeface", "edgeface-xs"): {"role": "embedder", "input": raw | crop},
        ("yunet", "yunet_n_dynamic"): {
            "role": "detector",
            "input": raw,
            "output": {"layout": "yunet"},
        },
    }
    for (name, file), card in cards.items():
        (out / name).mkdir(parents=True)
        shutil.copyfile(models / f"{file}.onnx", out / name / "model.onnx")
        (out / name / "card.json").write_text(json.dumps({"format": 1} | card))


if __name__ == "__main__":
    typer.run(main)

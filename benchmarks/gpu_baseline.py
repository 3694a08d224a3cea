"""The same three models as people would script them: PyTorch in FP32, with OpenCV around it.

It takes the best face of each photo, in batches, with no second look. So it does less than we do.
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import torch
import typer

from ccfftool.jobs.bench import example_photos
from ccfftool.models import cards, graphs
from ccfftool.models.torch_graph import TorchGraph
from ccfftool.ops import geometry, kernels
from ccfftool.ops.detections import Detections

BATCH, CANVAS = 64, 128


def main(seconds: float = 3, device: str = "cuda") -> None:
    chosen = [cards.find(role, "builtin") for role in ("detector", "generator", "embedder")]
    detector, generator, embedder = (
        TorchGraph(graphs.folded(graphs.read(m.graph))).to(device) for m in chosen
    )
    wide, small = (model.convention.template for model in chosen[1:])

    def run(network: TorchGraph, crops: list[np.ndarray]) -> np.ndarray:
        batch = np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
        with torch.no_grad():
            return network(torch.from_numpy(batch).to(device))[0].contiguous().cpu().numpy()

    def cut(image: np.ndarray, affine: np.ndarray, size: kernels.Size) -> np.ndarray:
        return cv2.warpAffine(image, affine, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    def step(paths: list[Path], out: str) -> None:
        images = [
            image
            for path in paths
            if (image := cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)) is not None
        ]
        image_index, table = kernels.decode_boxes(
            run(detector, [cv2.resize(i, (CANVAS, CANVAS)) for i in images]), 0
        )
        each = (Detections(table[image_index == n]) for n in range(len(images)))
        best = Detections.joined(faces[faces.scores.argmax()] for faces in each)
        landmarks = best.landmarks * len(images[0]) / CANVAS
        affines = wide.affines(landmarks, geometry.looks_left(landmarks))
        outputs = run(
            generator, [cut(i, m, wide.size) for i, m in zip(images, affines, strict=True)]
        )
        views = list(((outputs.transpose(0, 2, 3, 1) + 1) * 127.5).clip(0, 255).astype(np.uint8))
        crops = [
            cut(i, m, small.size) for i, m in zip(images, small.affines(landmarks), strict=True)
        ]
        in_view = small.within(geometry.VIEW)
        run(embedder, crops + [cut(view, in_view, small.size) for view in views])
        for view in views:
            cv2.imwrite(f"{out}/{time.perf_counter_ns()}.jpg", view[..., ::-1])

    with tempfile.TemporaryDirectory() as scratch:
        paths = list(islice(cycle(example_photos(Path(scratch))), BATCH))
        step(paths, scratch)
        started, done = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < seconds:
            step(paths, scratch)
            done += BATCH
    print(
        f"PyTorch FP32 with OpenCV, one process, batches of {BATCH}: {done / spent:,.0f} images/s"
    )


if __name__ == "__main__":
    typer.run(main)

"""YuNet as the detector's teacher: its feature maps, and how much like a face it finds each place.

It learnt from crowds, which the training set lacks, and this passes some of that on.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .recognisers import OnCpu, with_outputs

STRIDES = (8, 16, 32)
MAPS = ("241", "250", "287", "291")  # the backbone's at strides 8 and 16, then the neck's
CHANNELS = 64
MOST_FACES = 48  # candidates in a patch


class Lesson(NamedTuple):
    maps: list[Tensor]
    centres: Tensor  # (N, candidates, 2)
    sizes: Tensor  # (N, candidates): a box's longer side
    scores: Tensor  # (N, candidates)


class YuNet:
    def __init__(self, graph: Path) -> None:
        self._network = OnCpu(with_outputs(graph, MAPS, "yunet_n_dynamic"))

    def __call__(self, pixels: Tensor) -> Lesson:
        """`pixels` is uint8 RGB (N, side, side, 3), and the side is a multiple of 32."""
        side = pixels.shape[1]
        outputs = self._network(pixels.flip(3).permute(0, 3, 1, 2).float())
        scores, boxes = [], []
        for stride in STRIDES:
            corners = np.stack(np.meshgrid(*[np.arange(side // stride)] * 2), -1).reshape(-1, 2)
            shifts, log_sizes = outputs[f"bbox_{stride}"].split(2, -1)
            centres = shifts + shifts.new_tensor(corners)
            boxes.append(torch.cat([centres, log_sizes.amax(-1, True).exp()], -1) * stride)
            scores.append((outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"])[..., 0].sqrt())
        pooled = torch.cat(scores, 1)
        best, which = pooled.topk(min(MOST_FACES, pooled.shape[1]))
        kept = torch.cat(boxes, 1).take_along_dim(which[..., None], 1)
        return Lesson([outputs[name] for name in MAPS], kept[..., :2], kept[..., 2], best)

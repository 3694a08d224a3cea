"""Makes an embedder count for less the ways in which one person's photos differ.

A small student keeps much of the pose and lighting that its teacher drops. This is within-class
covariance normalisation, folded into the last layers, so it costs nothing at inference.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batches import pictures
from ..networks.embedder import Staged

# Of the mean variance. Without it, axes that these few people hardly vary along take over.
FLOOR = 0.5


def fit(vectors: Tensor, people: Sequence[str], weights: Tensor) -> tuple[Tensor, Tensor]:
    """The centre (D,) and the matrix (D, D) of `(vector - centre) @ matrix`. `weights` is (N,)."""
    who = torch.tensor(np.unique(people, return_inverse=True)[1])
    counts = who.bincount()
    means = vectors.new_zeros(len(counts), vectors.shape[1]).index_add(0, who, vectors)
    spread = vectors - (means / counts[:, None])[who]
    variances, axes = torch.linalg.eigh(spread.T @ (spread * weights[:, None]))
    gains = (variances / variances.mean() + FLOOR).rsqrt()
    # Of all such matrices, the symmetric one stays nearest the teacher, for a later --init.
    return vectors.mean(0), axes * gains @ axes.T


@torch.no_grad()
def whitened(network: Staged, crops: np.ndarray, people: Sequence[str], weights: Tensor) -> Staged:
    """A copy, fitted to uint8 (N, H, W, 3) crops. It is unchanged if too few share a person."""
    network = copy.deepcopy(network).eval()
    layers: Any = network.project
    *_, linear, norm = layers
    if len(people) - len(set(people)) < linear.out_features:
        return network
    parts = torch.from_numpy(crops).to(linear.weight.device).split(64)
    vectors = torch.cat([network.features(pictures(part))[-1] for part in parts]).cpu()
    centre, matrix = fit(vectors, people, weights)
    network.cpu()
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    linear.bias.copy_(((linear.bias - norm.running_mean) * gain + norm.bias - centre) @ matrix)
    linear.weight.copy_(matrix @ (gain[:, None] * linear.weight))
    # The norm now changes nothing, in training too.
    norm.running_mean.zero_()
    norm.bias.zero_()
    norm.running_var.copy_(((vectors - centre) @ matrix).var(0))
    norm.weight.copy_((norm.running_var + norm.eps).sqrt())
    return network

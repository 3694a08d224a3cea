"""FF-GAN's losses, each the mean over a batch. Their forms are recalled, not checked.

So are their scales. As plain norms, the pixel losses swamp the rest, and stage 1 gives one picture
for every face. So they are taken for each pixel, and L1 as a percentage.
"""

import torch
from torch import Tensor, linalg
from torch.nn import functional as F


def coefficients(p: Tensor, true: Tensor, importance: Tensor) -> Tensor:
    """R's squared distance, weighted by each coefficient's importance."""
    return ((p - true).square() @ importance).mean()


def reconstruction(generated: Tensor, true: Tensor) -> Tensor:
    return 100 * (generated - true).abs().mean()


def variation(generated: Tensor) -> Tensor:
    """Total variation, for each pixel."""
    return generated.diff(dim=2).abs().mean() + generated.diff(dim=3).abs().mean()


def gan(logits: Tensor, real: bool) -> Tensor:
    """D's cross-entropy, were these pictures real, or generated."""
    return -logits.log_softmax(1)[:, int(real)].mean()


def identity(logits: Tensor, people: Tensor, features: Tensor, source: Tensor) -> Tensor:
    """C's cross-entropy, or where the person is -1, the squared distance of its features."""
    entropy = F.cross_entropy(logits, people, ignore_index=-1, reduction="none")
    return torch.where(people >= 0, entropy, (features - source).square().sum(1)).mean()


def symmetry(generated: Tensor, from_mirror: Tensor, mask: Tensor) -> Tensor:
    """RMS gaps between the outputs for a picture and its mirror image, under each one's mask."""
    gap = generated - from_mirror
    norms = [linalg.vector_norm((gap * m).flatten(1), dim=1) for m in (mask, mask.flip(3))]
    return (norms[0] + norms[1]).mean() / gap[0].numel() ** 0.5

"""CCFF-GAN's losses, each the mean over a batch.

The paper gives no reductions. Here L1 is the mean over pixels, as a percentage: as a plain mean,
the other losses drown it, and every face comes out the same. L2 is each sample's unsquared norm.
On phi34, whose scale depends on the recogniser, it is relative to the original's norm.
"""

from torch import Tensor, linalg

WEIGHTS = {"pair": 1.0, "cc": 5.0, "adv": 0.05, "ip": 0.01}


def _norms(x: Tensor) -> Tensor:
    return linalg.vector_norm(x.float().flatten(1), dim=1)


def pair(generated: Tensor, true: Tensor) -> Tensor:
    """Eq. 1."""
    return 100 * (generated - true).abs().mean()


def cycle(returned: Tensor, original: Tensor) -> Tensor:
    """Eq. 2, on phi34."""
    return (_norms(returned - original) / _norms(original)).mean()


def discriminator(real: Tensor, generated: Tensor) -> Tensor:
    """Eq. 3: least squares."""
    return (real - 1).square().mean() + generated.square().mean()


def adversarial(generated: Tensor) -> Tensor:
    """Eq. 4."""
    return (generated - 1).square().mean()


def identity(generated: Tensor, source: Tensor) -> Tensor:
    """Eq. 5, on phi_-2."""
    return _norms(generated - source).mean()

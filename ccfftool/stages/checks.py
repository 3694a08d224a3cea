"""Checks on what a model gives, since it may be anyone's."""

import numpy as np

from ..errors import CcffError
from ..models.cards import Model
from ..ops.streams import Array


def check_shape(model: Model, output: Array, shape: tuple[int, ...]) -> None:
    if output.shape != shape or output.dtype != np.float32:
        raise CcffError(f"{model.graph} gave {output.dtype} {output.shape}, not float32 {shape}")


def check_finite(model: Model, *outputs: np.ndarray) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise CcffError(f"{model.graph} gave values that are not finite")

"""Back ends: each runs ONNX graphs on one kind of hardware."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

# float32 (N, 3, H, W) in; the graph's outputs by name, in the graph's order, out.
Network = Callable[[np.ndarray], dict[str, np.ndarray]]


class Backend(Protocol):
    def load(self, graph: Path, int8: Path | None = None) -> Network:
        """Compile `graph`, or its quantized twin where that is faster."""

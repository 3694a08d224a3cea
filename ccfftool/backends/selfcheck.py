"""Holds a network on a GPU to the same model on the CPU, on the bundled example."""

from pathlib import Path

import numpy as np

from .. import decoding
from ..geometry import VIEW
from ..kernels import Album
from ..lanes import HOST, Lane
from ..models import Model
from . import Backend, Network

EXAMPLE = Path(__file__).parents[1] / "examples/astronaut_turned.jpg"
LANDMARKS = np.array([[132, 116], [170, 117], [163, 140], [135, 162], [166, 162]], float)
MOST_ERROR = 0.03  # of each output's norm. FP16 gives under a tenth of this


def outputs(model: Model, network: Network, lane: Lane) -> dict[str, np.ndarray]:
    c = model.convention
    template = VIEW if model.role == "detector" else c.template
    album = Album(lane.upload("photos", [decoding.decode(EXAMPLE).pixels]), lane)
    results = network(
        album.align(np.zeros(1), template.maps(LANDMARKS)[None], template.size, c.norm), lane
    )
    return dict(zip(results, lane.download(*results.values()), strict=True))


def fault(model: Model, network: Network, backend: Backend) -> str | None:
    """What is wrong with the network, in words, if anything is."""
    from .cpu import CpuBackend

    with backend.lane() as lane:
        got = outputs(model, network, lane)
    for name, wanted in outputs(model, CpuBackend(1, exact=True).load(model), HOST).items():
        if not np.isfinite(got[name]).all():
            return f"gives values of {name} that are not finite"
        if np.linalg.norm(got[name] - wanted) > MOST_ERROR * np.linalg.norm(wanted):
            return f"disagrees with the CPU on {name}"
    return None

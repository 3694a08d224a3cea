"""Holds a network on a GPU to the same model on the CPU, on the bundled example."""

import hashlib
from importlib.util import find_spec

import numpy as np

from ..errors import CcffError, Unsupported
from ..files import EXAMPLES, PORTRAITS
from ..media import decoding
from ..models import cache
from ..models.cards import Model
from ..ops.geometry import VIEW
from ..ops.kernels import ImageBatch
from ..ops.streams import HOST, Stream
from . import Backend, Network

EXAMPLE = EXAMPLES / "astronaut_turned.jpg"
LANDMARKS = np.array(PORTRAITS[EXAMPLE.name], float).reshape(5, 2)
MOST_ERROR = 0.03  # of each output's norm


def outputs(model: Model, network: Network, stream: Stream) -> dict[str, np.ndarray]:
    c = model.convention
    template = VIEW if model.role == "detector" else c.template
    images = ImageBatch(stream.upload("photos", [decoding.decode(EXAMPLE).pixels]), stream)
    results = network(
        images.align(np.zeros(1), template.affines(LANDMARKS)[None], template.size, c.norm, c.fill),
        stream,
    )
    return dict(zip(results, stream.download(*results.values()), strict=True))


def check_once(model: Model, network: Network, backend: Backend, fingerprint: str) -> None:
    """Raises Unsupported if the network is wrong. One that has passed is not checked again."""
    passed = cache.folder() / "checked" / hashlib.sha256(fingerprint.encode()).hexdigest()
    if passed.exists() or not find_spec("openvino"):  # the GPU checks run without it
        return
    from .cpu import CpuBackend

    wanted = outputs(model, CpuBackend(exact=True).load(model), HOST)
    try:
        with backend.undisturbed(), backend.stream() as stream:
            for _ in range(3):  # launched, then recorded, then replayed
                _compare(outputs(model, network, stream), wanted)
    except CcffError as error:
        raise Unsupported(f"{backend.name} fails its check on {model.graph}: {error}") from error
    cache.store(passed, b"")


def _compare(got: dict[str, np.ndarray], wanted: dict[str, np.ndarray]) -> None:
    for name, values in wanted.items():
        if not np.isfinite(got[name]).all():
            raise CcffError(f"its {name} is not finite")
        if np.linalg.norm(got[name] - values) > MOST_ERROR * np.linalg.norm(values):
            raise CcffError(f"its {name} disagrees with the CPU's")

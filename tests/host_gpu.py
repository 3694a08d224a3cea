"""A stand-in for a GPU, on host memory, so that its scheduling can be tested without one."""

import ctypes
import threading
from functools import partial

import numpy as np
import pytest

from ccfftool import Frontalizer, _kernels, pipeline
from ccfftool.backends import device, gpu
from ccfftool.backends.cpu import CpuBackend
from ccfftool.backends.device import DeviceArray


def on_host(array):
    if not isinstance(array, DeviceArray):
        return array
    size = array.strides[0] * len(array) if array.strides else array.nbytes
    return np.ndarray(
        array.shape,
        array.dtype,
        (ctypes.c_char * size).from_address(array.address),
        0,
        array.strides,
    )


class Block:
    def __init__(self, size):
        self.bytes = np.zeros(size, "B")
        self.address, self.size = self.bytes.ctypes.data, size


class HostDriver:
    """Copies to the host happen as late as a GPU may do them: when their stream is waited for."""

    ordinal, gpu, turing, largest = 0, "no GPU", False, np.inf

    def __init__(self):
        self.queues, self.replays, self.inside = {1: []}, 0, threading.local()

    def __enter__(self):
        self.inside.depth = getattr(self.inside, "depth", 0) + 1

    def __exit__(self, *_):
        self.inside.depth -= 1

    def allocate(self, size, stream):
        assert self.inside.depth
        if size > self.largest:
            raise MemoryError
        return Block(size)

    def pinned(self, size):
        return np.zeros(size, "B")

    def new_stream(self):
        self.queues[stream := len(self.queues) + 1] = []
        return stream

    def to_device(self, address, source, stream):
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def to_host(self, target, address, stream):
        self.queues[stream].append(
            partial(ctypes.memmove, target.ctypes.data, address, target.nbytes)
        )

    def wait(self, stream):
        assert self.inside.depth
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def holds(self, address):
        return True

    def record(self, launch, stream):
        def replay():
            self.replays += 1
            launch()

        return replay


class HostEngine(gpu.Engine):
    def __init__(self, model):
        self.network = CpuBackend(exact=True).load(model)
        self.fixed_batch = None if model.graph.name == "model.onnx" else 1

    def prepare(self, shape, stream):
        def call(batch, place):
            assert (
                batch.shape == shape
                and batch.address + batch.nbytes <= batch.owner.address + batch.owner.size
            )
            for name, output in self.network(on_host(batch)).items():
                on_host(place(name, output.shape))[:] = output

        return call


class HostBackend(gpu.GpuBackend):
    name = "host"

    def engine(self, model):
        return HostEngine(model)

    def fingerprint(self, model):
        return model.digest()


class Reference(CpuBackend):
    """The CPU, scanning the same canvases as a GPU."""

    canvas = gpu.GpuBackend.canvas


@pytest.fixture
def on_host_memory(monkeypatch, tmp_path):
    """The kernels are shown each device array as the host memory that it is."""
    for name in ("align", "resize", "pack", "unblend", "enlarge", "decode_boxes"):
        real = getattr(_kernels, name)
        monkeypatch.setattr(_kernels, name, lambda *a, real=real: real(*map(on_host, a)))
    images = _kernels.Images
    monkeypatch.setattr(_kernels, "Images", lambda arrays: images(tuple(map(on_host, arrays))))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(device, "_SMALLEST", 256)  # so that buffers have to grow


def opened(backend, settings=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "open_backend", lambda *_: backend)
        return Frontalizer(settings, backend="cpu", workers=3)

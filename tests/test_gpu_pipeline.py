"""The GPU pipeline's scheduling, with host memory in the GPU's place."""

import ctypes
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from conftest import assert_alike, assert_whole, mixed_photos, write_graph
from hypothesis import given
from hypothesis import strategies as st
from test_models import POOL

from ccfftool import CcffError, Frontalizer, Settings, _kernels, frontalizer, write_run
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

    ordinal, gpu, largest = 0, "no GPU", np.inf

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

    def prepare(self, shape, lane):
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


@pytest.fixture
def on_host_memory(monkeypatch, tmp_path):
    """The kernels are shown each device array as the host memory that it is."""
    for name in ("align", "resize", "pack", "gather"):
        real = getattr(_kernels, name)
        monkeypatch.setattr(_kernels, name, lambda *a, real=real: real(*map(on_host, a)))
    images = _kernels.Images
    monkeypatch.setattr(_kernels, "Images", lambda arrays: images(tuple(map(on_host, arrays))))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(device, "_SMALLEST", 256)  # so that buffers have to grow


def opened(backend, settings=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frontalizer, "open_backend", lambda *_: backend)
        return Frontalizer(settings, backend="cpu", workers=3)


def both(settings=None):
    backend = HostBackend((0,), 3, HostDriver())
    backend.limits = replace(backend.limits, photos=3, faces=4)
    lanes = opened(backend, settings)
    for lane in backend._lanes.queue:  # as before the self-check
        with backend.driver:
            lane.empty()
    backend.driver.replays = 0
    return lanes, opened(CpuBackend(exact=True), settings)


@pytest.mark.parametrize("settings", [Settings(), Settings(size=256, masks=True)])
def test_lanes_give_what_the_cpu_gives(settings, on_host_memory, tmp_path):
    (lanes, cpu), photos = both(settings), mixed_photos(tmp_path)
    wanted = list(cpu.results(photos))
    assert_alike(list(lanes.results(photos * 3)), wanted * 3)
    with lanes.pipeline.backend.undisturbed():
        for _ in range(4):
            assert_alike(lanes.pipeline(list(lanes._items(photos))), wanted)
    assert lanes.pipeline.backend.driver.replays


def test_a_model_with_a_fixed_batch(on_host_memory, tmp_path):
    lanes, cpu = both(Settings(embedder=write_graph(tmp_path / "m.onnx", POOL)))
    photos = mixed_photos(tmp_path)
    assert_alike(list(lanes.results(photos)), list(cpu.results(photos)))


def test_device_arrays_are_not_copied(on_host_memory, astronaut, frontalizer):
    (lanes, cpu), stack = both(), np.stack([astronaut, astronaut.rotate(20)])
    array = DeviceArray(stack.ctypes.data, stack.shape, stack.dtype, stack)
    lanes.pipeline.backend.driver.to_device = None
    assert_alike(list(lanes.results(array)), list(cpu.results(stack)))
    assert "needs the tensorrt or torch" in next(frontalizer.results([array[:1]])).error


def test_running_out_of_memory_shrinks_the_batch(on_host_memory, astronaut):
    (lanes, cpu), photos = both(), [np.asarray(astronaut.rotate(n)) for n in range(6)]
    lanes.pipeline.backend.driver.largest = 1 << 19
    assert_alike(list(lanes.results(photos)), list(cpu.results(photos)))
    assert lanes.pipeline.backend.limits.faces < 4
    lanes.pipeline.backend.driver.largest = 0
    (result,) = lanes.results(np.asarray(astronaut.resize((2000, 2000))))
    assert result.error == "there is not enough memory for it"


def test_nothing_is_recorded_while_the_caller_runs(on_host_memory, astronaut):
    lanes, _ = both()
    for _ in range(3):
        lanes.pipeline(list(lanes._items(np.asarray(astronaut))))
    assert not lanes.pipeline.backend.driver.replays


@given(st.integers(1, 512))
def test_padding_stays_within_the_buffer_and_the_profile(count):
    assert count <= gpu.padded(count) <= min(count * 1.5, 1 << (count - 1).bit_length())


def test_helper_processes_take_the_batches(gallery, tmp_path):
    backend = CpuBackend()
    backend.helpers = lambda most: [CpuBackend] * 2
    helped = opened(backend)
    wanted = list(helped.results(gallery))
    helped.crew.start(wait=True)
    helped.pipeline.detect = None  # so that only a helper can do the work
    assert_alike(list(helped.results(gallery)), wanted)
    assert write_run(helped, gallery, tmp_path / "out").faces == 3
    assert len(assert_whole(tmp_path / "out")) == 4
    for process in helped.crew.processes:
        process.kill()
    with pytest.raises(CcffError, match="a worker process stopped"):
        list(helped.results(gallery))


def test_auto_passes_over_a_back_end_that_fails_its_check(on_host_memory, monkeypatch, caplog):
    def open_backend(name, workers, devices):
        return CpuBackend() if name == "cpu" else HostBackend(devices, workers, HostDriver())

    monkeypatch.setattr(HostDriver, "to_device", lambda *_: None)
    monkeypatch.setattr(frontalizer, "open_backend", open_backend)
    monkeypatch.setattr(frontalizer, "obstacle", lambda name: name == "tensorrt")
    monkeypatch.setattr(frontalizer.log, "propagate", True)
    assert Frontalizer().backend.startswith("cpu") and "Passing over torch" in caplog.text
    with pytest.raises(CcffError, match="disagrees with the CPU"):
        Frontalizer(backend="torch")

"""The GPU pipeline's scheduling, with host memory in the GPU's place."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import POOL, assert_alike, assert_whole, mixed_photos, write_graph
from host_gpu import HostBackend, HostDriver, Reference, on_host, on_host_memory, opened  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from ccfftool import CcffError, Frontalizer, Settings, _kernels, pipeline, write_run
from ccfftool.backends import LARGEST_CANVAS, gpu
from ccfftool.backends.cpu import CpuBackend
from ccfftool.backends.device import DeviceArray
from ccfftool.stages.detect import DenseDetector


def both(settings=None):
    backend = HostBackend((0,), 3, HostDriver())
    backend.limits = replace(backend.limits, photos=3, faces=4)
    streams = opened(backend, settings)
    for stream in backend._streams.queue:  # as before the self-check
        with backend.driver:
            stream.empty()
    backend.driver.replays = 0
    return streams, opened(Reference(exact=True), settings)


@pytest.mark.parametrize("settings", [Settings(), Settings(size=256, masks=True)])
def test_lanes_give_what_the_cpu_gives(settings, on_host_memory, tmp_path):
    (streams, cpu), photos = both(settings), mixed_photos(tmp_path)
    wanted = list(cpu.results(photos))
    assert_alike(list(streams.results(photos * 3)), wanted * 3)
    with streams.pipeline.backend.undisturbed():
        for _ in range(4):
            assert_alike(streams.pipeline(list(streams._items(photos))), wanted)
    assert streams.pipeline.backend.driver.replays


def test_a_model_with_a_fixed_batch(on_host_memory, unchecked, tmp_path):
    streams, cpu = both(Settings(embedder=write_graph(tmp_path / "m.onnx", POOL)))
    photos = mixed_photos(tmp_path)
    assert_alike(list(streams.results(photos)), list(cpu.results(photos)))


def test_device_arrays_are_not_copied(on_host_memory, astronaut, frontalizer):
    (streams, cpu), stack = both(), np.stack([astronaut, astronaut.rotate(20)])
    array = DeviceArray(stack.ctypes.data, stack.shape, stack.dtype, stack)
    streams.pipeline.backend.driver.to_device = None
    assert_alike(list(streams.results(array)), list(cpu.results(stack)))
    assert "needs the tensorrt or torch" in next(frontalizer.results([array[:1]])).error


def test_running_out_of_memory_shrinks_the_batch(on_host_memory, astronaut):
    (streams, cpu), photos = both(), [np.asarray(astronaut.rotate(n)) for n in range(6)]
    streams.pipeline.backend.driver.largest = 2 << 20  # one canvas
    assert_alike(list(streams.results(photos)), list(cpu.results(photos)))
    assert streams.pipeline.backend.limits.faces < 4
    streams.pipeline.backend.driver.largest = 0
    (result,) = streams.results(np.asarray(astronaut.resize((2000, 2000))))
    assert result.error == "there is not enough memory for it"


def test_nothing_is_recorded_while_the_caller_runs(on_host_memory, astronaut):
    streams, _ = both()
    for _ in range(3):
        streams.pipeline(list(streams._items(np.asarray(astronaut))))
    assert not streams.pipeline.backend.driver.replays


def test_a_failed_recording_is_tried_once_and_the_job_goes_on(on_host_memory, astronaut):
    (streams, cpu), photo, tries = both(), np.asarray(astronaut), []

    def record(launch, stream):
        tries.append(launch)
        raise CcffError("CUDA failed: CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")

    streams.pipeline.backend.driver.record = record
    with streams.pipeline.backend.undisturbed():
        for _ in range(4):
            assert_alike(streams.pipeline(list(streams._items(photo))), list(cpu.results(photo)))
    assert len(tries) == len(set(tries)) > 0


def test_every_shape_of_the_built_in_models_has_room_for_a_plan():
    backend = HostBackend((0,), 1, HostDriver())
    sides = range(1, LARGEST_CANVAS + 1, 7)
    canvases = {backend.canvas((width, height)) for width in sides for height in sides}
    refinement, faces = (DenseDetector.refine_side,) * 2, gpu.LIMITS.faces
    batches = [*map(backend.canvases, [*canvases, refinement]), faces, 2 * faces]
    assert sum(len({gpu.padded(n + 1) for n in range(most)}) for most in batches) <= gpu.PLANS


@given(st.integers(1, 512))
def test_padding_stays_within_the_buffer_and_the_profile(count):
    assert count <= gpu.padded(count) <= min(count * 1.5, 1 << (count - 1).bit_length())


def test_helper_processes_take_the_batches(gallery, tmp_path):
    backend = CpuBackend()
    backend.helpers = lambda most: [CpuBackend] * 2
    helped = opened(backend)
    wanted = list(helped.results(gallery))
    helped.pool.start(wait=True)
    helped.pipeline.detect = None  # so that only a helper can do the work
    assert_alike(list(helped.results(gallery)), wanted)
    assert write_run(helped, gallery, tmp_path / "out").faces == 3
    assert len(assert_whole(tmp_path / "out")) == 4
    for process in helped.pool.processes:
        process.kill()
    with pytest.raises(CcffError, match="a worker process stopped"):
        list(helped.results(gallery))


def test_auto_passes_over_a_back_end_that_fails_its_check(on_host_memory, monkeypatch, caplog):
    def open_backend(name, workers, devices):
        return CpuBackend() if name == "cpu" else HostBackend(devices, workers, HostDriver())

    monkeypatch.setattr(HostDriver, "to_device", lambda *_: None)
    monkeypatch.setattr(pipeline, "open_backend", open_backend)
    monkeypatch.setattr(pipeline, "obstacle", lambda name: name == "tensorrt")
    monkeypatch.setattr(pipeline.log, "propagate", True)
    assert Frontalizer().backend.startswith("cpu") and "Passing over torch" in caplog.text
    with pytest.raises(CcffError, match="disagrees with the CPU"):
        Frontalizer(backend="torch")


@pytest.mark.parametrize("kind", [MemoryError, RuntimeError, CcffError])
def test_auto_passes_over_a_gpu_that_cannot_start(kind, monkeypatch, caplog):
    def open_backend(name, workers, devices):
        if name != "cpu":
            raise kind("the GPU is full")
        return CpuBackend()

    monkeypatch.setattr(pipeline, "open_backend", open_backend)
    monkeypatch.setattr(pipeline, "obstacle", lambda name: None)
    monkeypatch.setattr(pipeline.log, "propagate", True)
    assert Frontalizer().backend.startswith("cpu") and "the GPU is full" in caplog.text
    with pytest.raises(CcffError, match="the GPU is full"):
        Frontalizer(backend="tensorrt")


def test_an_old_driver_is_named(monkeypatch, caplog):
    monkeypatch.setattr(_kernels, "with_cuda", True)
    monkeypatch.setattr(_kernels, "cuda_driver", lambda: 12040)
    monkeypatch.setattr(pipeline.log, "propagate", True)
    assert Frontalizer().backend.startswith("cpu") and "is for CUDA 12.4" in caplog.text
    with pytest.raises(CcffError, match="driver 580"):
        Frontalizer(backend="torch")

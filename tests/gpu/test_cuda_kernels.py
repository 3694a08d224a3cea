"""The CUDA kernels against the same kernels on the CPU. compute-sanitizer runs this file too."""

from threading import RLock

import numpy as np
import pytest
from test_kernels import IMAGENET_BGR, MAPS, QUARTER, SIZES, noise, slid

from ccfftool import _kernels
from ccfftool.backends.device import GpuStream
from ccfftool.ops import kernels
from ccfftool.ops.kernels import ImageBatch

pytestmark = pytest.mark.skipif(
    not _kernels.cuda_devices(), reason="needs an NVIDIA GPU and a CUDA build"
)
IMAGES = [noise(*size) for size in SIZES]
INDEX = np.array([4, 0, 1, 2, 3, 4])


@pytest.fixture(scope="module")
def stream():
    driver = pytest.importorskip("ccfftool.backends.cuda").Driver(0)
    with driver:
        yield GpuStream(driver, RLock())


def assert_same(stream, work, tolerance):
    (got,) = stream.download(work(ImageBatch(stream.upload("photos", IMAGES), stream)))
    np.testing.assert_allclose(got.astype(float), work(ImageBatch(IMAGES)), atol=tolerance)


@pytest.mark.parametrize("fill", [None, 128])
@pytest.mark.parametrize("name", MAPS)
def test_align(name, fill, stream):
    affines = [MAPS[name]] * len(INDEX)
    assert_same(
        stream, lambda images: images.align(INDEX, affines, (33, 24), IMAGENET_BGR, fill), 1e-4
    )
    assert_same(stream, lambda images: images.align(INDEX, affines, (70, 9), None, fill), 1)


@pytest.mark.parametrize("step", [(1.7, 0.6), (9, 9)])
def test_resize(step, stream):
    windows = [[w // 3, h // 4, w, h] for h, w in np.array(SIZES)[INDEX]]
    steps = [step] * len(INDEX)
    assert_same(
        stream, lambda images: images.resize(INDEX, windows, steps, (33, 24), IMAGENET_BGR), 1e-4
    )


def test_pack(stream):
    def work(images):
        batch = images.align(INDEX, [MAPS["rotate"]] * len(INDEX), (33, 24), IMAGENET_BGR)
        return kernels.pack(batch, [True, False] * 3, IMAGENET_BGR, images.stream)

    assert_same(stream, work, 1)


@pytest.mark.parametrize("side", [130, 512])
def test_enlarge(side, stream):
    made = slid(IMAGES[4], mirror=True)
    assert_same(
        stream, lambda images: images.enlarge([4], QUARTER[None], (160, 128), made, side), 1
    )


@pytest.mark.parametrize("logit", [-9, 1, 9])
def test_gather(logit, stream):
    grid = np.random.default_rng(0).normal(size=(5, 15, 11, 37)).astype("f")
    on_gpu = stream.buffer("grid", grid.shape)
    stream.driver.to_device(on_gpu.address, grid, stream.handle)
    for got, wanted in zip(
        kernels.decode_boxes(on_gpu, logit, stream), kernels.decode_boxes(grid, logit), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-2)


def test_more_memory_than_there_is(stream):
    with pytest.raises(MemoryError):
        stream.buffer("huge", (1 << 44,), np.uint8)

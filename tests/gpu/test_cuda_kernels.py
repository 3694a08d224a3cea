"""The CUDA kernels against the same kernels on the CPU. compute-sanitizer runs this file too."""

from threading import RLock

import numpy as np
import pytest
from test_kernels import IMAGENET_BGR, MAPS, SIZES, noise

from ccfftool import _kernels, kernels
from ccfftool.backends.device import GpuLane
from ccfftool.kernels import Album

pytestmark = pytest.mark.skipif(
    not _kernels.cuda_devices(), reason="needs an NVIDIA GPU and a CUDA build"
)
IMAGES = [noise(*size) for size in SIZES]
INDEX = np.array([4, 0, 1, 2, 3, 4])


@pytest.fixture(scope="module")
def lane():
    driver = pytest.importorskip("ccfftool.backends.cuda").Driver(0)
    with driver:
        yield GpuLane(driver, RLock())


def assert_same(lane, work, tolerance):
    (got,) = lane.download(work(Album(lane.upload("photos", IMAGES), lane)))
    np.testing.assert_allclose(got.astype(float), work(Album(IMAGES)), atol=tolerance)


@pytest.mark.parametrize("fill", [None, 128])
@pytest.mark.parametrize("name", MAPS)
def test_align(name, fill, lane):
    maps = [MAPS[name]] * len(INDEX)
    assert_same(lane, lambda album: album.align(INDEX, maps, (33, 24), IMAGENET_BGR, fill), 1e-4)
    assert_same(lane, lambda album: album.align(INDEX, maps, (70, 9), None, fill), 1)


@pytest.mark.parametrize("step", [(1.7, 0.6), (9, 9)])
def test_resize(step, lane):
    windows = [[w // 3, h // 4, w, h] for h, w in np.array(SIZES)[INDEX]]
    steps = [step] * len(INDEX)
    assert_same(
        lane, lambda album: album.resize(INDEX, windows, steps, (33, 24), IMAGENET_BGR), 1e-4
    )


def test_pack(lane):
    def work(album):
        batch = album.align(INDEX, [MAPS["rotate"]] * len(INDEX), (33, 24), IMAGENET_BGR)
        return kernels.pack(batch, [True, False] * 3, IMAGENET_BGR, album.lane)

    assert_same(lane, work, 1)


@pytest.mark.parametrize("logit", [-9, 1, 9])
def test_gather(logit, lane):
    grid = np.random.default_rng(0).normal(size=(5, 15, 11, 37)).astype("f")
    on_gpu = lane.buffer("grid", grid.shape)
    lane.driver.to_device(on_gpu.address, grid, lane.stream)
    for got, wanted in zip(
        kernels.gather(on_gpu, logit, lane), kernels.gather(grid, logit), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-2)


def test_more_memory_than_there_is(lane):
    with pytest.raises(MemoryError):
        lane.buffer("huge", (1 << 44,), np.uint8)

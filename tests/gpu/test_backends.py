"""Each GPU back end that can run here, against FP32 on the CPU."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import EXAMPLES, ROOT, assert_alike, assert_whole, cli, mixed_photos

from ccfftool import Frontalizer, Settings, _kernels, pipeline, write_run
from ccfftool.backends import Backend, Limits
from ccfftool.backends.choice import obstacle
from ccfftool.backends.gpu import GpuBackend

pytestmark = pytest.mark.skipif(
    not _kernels.cuda_devices(), reason="needs an NVIDIA GPU and a CUDA build"
)


class Reference(Backend):
    """ONNX Runtime, which a GPU machine is more likely to have than OpenVINO."""

    name, limits = "reference", Limits(32, 16 << 20, 8, 1 << 17)
    canvas = GpuBackend.canvas  # so that both scan the same pixels

    def load(self, model):
        session = pytest.importorskip("onnxruntime").InferenceSession(
            model.graph, providers=["CPUExecutionProvider"]
        )
        names = [output.name for output in session.get_outputs()]
        return lambda batch, stream: dict(
            zip(names, session.run(None, {"rgb": batch}), strict=True)
        )


@pytest.fixture(scope="module", params=["torch", "tensorrt"])
def name(request):
    if cause := obstacle(request.param):
        pytest.skip(cause)
    return request.param


@pytest.fixture(scope="module")
def gpu(name):
    return Frontalizer(backend=name, workers=3)


def reference(settings=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "open_backend", lambda *_: Reference())
        return Frontalizer(settings, backend="cpu")


def test_mixed_photos_match_the_cpu_with_and_without_graphs(gpu, tmp_path):
    photos = mixed_photos(tmp_path)
    wanted = list(reference().results(photos))
    for _ in range(4):
        assert_alike(list(gpu.results(photos)), wanted)
    assert any(
        plan.replay
        for stream in gpu.pipeline.backend._streams.queue
        for plan in stream.plans.values()
    )


def test_large_views_and_masks(name, tmp_path):
    settings, photos = Settings(size=256, masks=True), mixed_photos(tmp_path)
    assert_alike(
        list(Frontalizer(settings, backend=name).results(photos)),
        list(reference(settings).results(photos)),
    )


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_arrays_on_the_device_while_the_caller_waits_for_it(library, gpu, astronaut):
    module, image = pytest.importorskip(library), np.array(astronaut)
    stack = np.repeat(np.stack([image, image * 0, image[:, ::-1]])[None], 500, 0).reshape(
        -1, *image.shape
    )
    on_gpu = module.from_numpy(stack).cuda() if library == "torch" else module.asarray(stack)
    wait = module.cuda.synchronize if library == "torch" else module.cuda.runtime.deviceSynchronize
    got = [(result, wait())[0] for result in gpu.results(on_gpu)]
    wanted = list(gpu.results(stack[:3]))
    assert_alike(got[:3] + got[-3:], wanted * 2)
    assert_alike(
        list(gpu.results([on_gpu[0, 10:, 20:], image])), list(gpu.results([image[10:, 20:], image]))
    )
    assert "contiguous rows" in next(gpu.results(on_gpu[0, :, ::2])).error


def test_helpers_write_the_same_run(gpu, gallery, tmp_path):
    write_run(gpu, gallery, tmp_path / "alone")
    gpu.pool.start(wait=True)
    assert gpu.pool.ready == 3
    write_run(gpu, gallery, tmp_path / "helped")
    alone, helped = (
        assert_whole(tmp_path / run).dropna(subset="face") for run in ("alone", "helped")
    )
    assert alone.output.tolist() == helped.output.tolist()
    assert np.vecdot(np.stack(alone.embedding), np.stack(helped.embedding)).min() > 0.999


def test_running_out_of_memory_shrinks_the_batch(name, astronaut):
    if name != "torch":
        pytest.skip("only torch can be given less memory than the GPU has")
    import torch

    small = Frontalizer(backend=name, workers=1)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2**27) / torch.cuda.mem_get_info()[1]
    )
    try:
        assert len(list(small.faces([np.asarray(astronaut)] * 256))) == 256
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert small.pipeline.backend.limits.faces < 256


def test_the_command_chooses_a_gpu(tmp_path):
    done = cli("frontalize", EXAMPLES, "--out", tmp_path / "out", "--devices", "0")
    assert done.returncode == 0 and done.stderr.startswith("Back end: t"), done.stderr
    assert len(assert_whole(tmp_path / "out")) == 3


@pytest.mark.skipif(not find_spec("pycuda"), reason="needs the pycuda extra")
def test_the_pycuda_example():
    command = [sys.executable, ROOT / "docs/pycuda_example.py", EXAMPLES / "hopper.jpg"]
    assert (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.count("yaw") == 1
    )

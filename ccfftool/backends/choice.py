"""Which back ends can run here, and opening one."""

from importlib.util import find_spec
from typing import Literal

from .. import _kernels
from ..errors import Unsupported
from . import Backend

BackendName = Literal["auto", "cpu", "tensorrt", "torch"]
FASTEST_FIRST = ("tensorrt", "torch", "cpu")


def old_driver() -> str | None:
    """Why the NVIDIA driver will not do, if there is one."""
    major, minor = divmod(_kernels.cuda_driver() // 10, 100)
    if not 0 < major < 13:
        return None
    return f"the NVIDIA driver is for CUDA {major}.{minor}: CUDA 13 needs driver 580 or later"


def obstacle(name: str) -> str | None:
    """Why this back end cannot run, and what would mend that."""
    if name == "cpu":
        return None if find_spec("openvino") else "openvino is not installed"
    if not _kernels.with_cuda:
        return "ccfftool was built without CUDA: reinstall it with nvcc on PATH"
    if cause := old_driver():
        return cause
    if not _kernels.cuda_devices():
        return "no NVIDIA GPU was found"
    if name == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        return "TensorRT is not installed: install the [gpu] or [rtx] extra"
    for module in ("cuda", "onnx", "onnxscript", *["torch"] * (name == "torch")):
        if not find_spec(module):
            extra = "torch" if name == "torch" else "gpu"
            return f"{module} is not installed: install the [{extra}] extra"
    if name == "torch":
        import torch

        if not torch.cuda.is_available():
            return "this build of torch cannot use the GPU: install one with CUDA"
    return None


def open_backend(name: str, workers: int, devices: tuple[int, ...] = (0,)) -> Backend:
    if cause := obstacle(name):
        raise Unsupported(f"the {name} back end cannot run: {cause}")
    if name == "cpu":
        from .cpu import CpuBackend

        return CpuBackend()
    if max(devices) >= _kernels.cuda_devices():
        raise Unsupported(
            f"there is no GPU {max(devices)}: they run from 0 to {_kernels.cuda_devices() - 1}"
        )
    if name == "torch":
        from .torch_fp16 import TorchBackend

        return TorchBackend(devices, workers)
    from .tensorrt_fp16 import TensorRtBackend

    return TensorRtBackend(devices, workers)

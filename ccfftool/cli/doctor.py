from importlib import metadata

from .. import _kernels
from ..backends.choice import FASTEST_FIRST, obstacle
from ..models import cache
from ..scheduling import cores

PACKAGES = ("ccfftool", "openvino", "cuda-bindings", "tensorrt", "tensorrt-rtx", "torch", "onnx")


def doctor() -> None:
    """Say what is installed, which back end would run, and what a faster one needs."""
    for package in PACKAGES:
        versions = [found.version for found in metadata.distributions(name=package)]
        print(f"{package:15}{versions[0] if versions else 'not installed'}")
    print(f"{'CUDA kernels':15}{'compiled in' if _kernels.with_cuda else 'not compiled in'}")
    print(f"{'hardware':15}{cores()} cores, {_kernels.cuda_devices()} NVIDIA GPUs")
    print(f"{'cache':15}{cache.folder()}\n")
    causes = {name: obstacle(name) for name in FASTEST_FIRST}
    for name, cause in causes.items():
        print(f"{name:15}{f'cannot run: {cause}' if cause else 'can run'}")
    usable = [name for name, cause in causes.items() if not cause]
    print(f"\n--backend auto would use {usable[0] if usable else 'none of them'}")

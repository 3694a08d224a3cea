"""The CUDA driver calls that the GPU pipeline makes, on a device's primary context."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ..errors import CcffError, Unsupported

_POOL_BYTES = 64 << 20
_TURING = (7, 5)  # its compute capability


def _ok(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CcffError(f"CUDA failed: {status.name}")
    return values[0] if len(values) == 1 else values


class Allocation:
    """Memory that is freed once nothing refers to it."""

    def __init__(self, address: int, size: int, free: Callable[[int], object]) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, free, address).atexit = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }


class Driver:
    def __init__(self, ordinal: int) -> None:
        _ok(cu.cuInit(0))
        self.ordinal, device = ordinal, _ok(cu.cuDeviceGet(ordinal))
        self.gpu = ctypes.create_string_buffer(_ok(cu.cuDeviceGetName(128, device))).value.decode()
        major, minor, has_pools = (
            _ok(cu.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            )
        )
        self.turing = (major, minor) == _TURING
        if (major, minor) < _TURING:
            raise Unsupported(f"the {self.gpu} is older than Turing, the first that CUDA 13 runs")
        if not has_pools:
            raise Unsupported(f"the {self.gpu} has no CUDA memory pools, which the kernels need")
        self._context = _ok(cu.cuDevicePrimaryCtxRetain(device))
        # The kernels take their tables from this pool, which by default empties at each wait.
        pool = _ok(cu.cuDeviceGetDefaultMemPool(device))
        keep = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if int(_ok(cu.cuMemPoolGetAttribute(pool, keep))) < _POOL_BYTES:
            _ok(cu.cuMemPoolSetAttribute(pool, keep, cu.cuuint64_t(_POOL_BYTES)))

    def __enter__(self) -> None:
        """Each call below needs this on its thread."""
        _ok(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and the total."""
        free, total = _ok(cu.cuMemGetInfo())
        return free, total

    def allocate(self, size: int, stream: int) -> Allocation:
        block = Allocation(int(_ok(cu.cuMemAlloc(size))), size, self._freeing(cu.cuMemFree))
        _ok(cu.cuMemsetD8Async(block.address, 0, size, stream))
        return block

    def pinned(self, size: int) -> np.ndarray:
        return np.asarray(
            Allocation(int(_ok(cu.cuMemAllocHost(size))), size, self._freeing(cu.cuMemFreeHost))
        )

    def new_stream(self) -> int:
        return int(_ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))

    def to_device(self, address: int, source: np.ndarray, stream: int) -> None:
        _ok(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))

    def to_host(self, target: np.ndarray, address: int, stream: int) -> None:
        _ok(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))

    def wait(self, stream: int) -> None:
        """Sleep, where cuStreamSynchronize would spin, until the stream has caught up."""
        flags = (
            cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC.value
            | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        )
        event = _ok(cu.cuEventCreate(flags))
        try:
            _ok(cu.cuEventRecord(event, stream))
            _ok(cu.cuEventSynchronize(event))
        finally:
            cu.cuEventDestroy(event)

    def holds(self, address: int) -> bool:
        wanted = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cu.cuPointerGetAttribute(wanted, address)
        return status == cu.CUresult.CUDA_SUCCESS and int(ordinal) == self.ordinal

    def record(self, launch: Callable[[], None], stream: int) -> Callable[[], None]:
        """A function that repeats what `launch` puts on the stream, as one CUDA graph."""
        _ok(
            cu.cuStreamBeginCapture(
                stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            )
        )
        try:
            launch()
        finally:
            answer = cu.cuStreamEndCapture(stream)
        graph = _ok(answer)
        runnable = _ok(cu.cuGraphInstantiate(graph, 0))
        cu.cuGraphDestroy(graph)

        def replay() -> None:
            _ok(cu.cuGraphLaunch(runnable, stream))

        weakref.finalize(replay, cu.cuGraphExecDestroy, runnable).atexit = False
        return replay

    def _freeing(self, free: Callable[[int], object]) -> Callable[[int], None]:
        def in_context(address: int) -> None:
            with self:
                free(address)

        return in_context

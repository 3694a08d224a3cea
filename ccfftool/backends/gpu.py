"""The GPU pipeline that the `tensorrt` and `torch` back ends share. Only their engines differ.

Each batch takes a stream, so one batch's copies and host work overlap another's kernels. A network
that meets the same shape again on a stream is recorded as a CUDA graph, and replayed from then on.
"""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import LifoQueue
from threading import RLock
from typing import TYPE_CHECKING

from ..errors import CcffError, PhotoError
from ..models.cards import Model
from ..ops.kernels import Size
from ..ops.streams import Array, Stream
from . import Backend, Limits, Network, selfcheck
from .device import DeviceArray, GpuStream

if TYPE_CHECKING:
    from .cuda import Driver

LIMITS = Limits(photos=256, pixel_bytes=128 << 20, faces=256, canvas_pixels=1 << 22)
STREAMS = 3
PLANS = 128  # kept for each stream: more than the shapes that the built-in models can meet
HELPER_BYTES = 3 << 30  # of GPU memory, for another process
DEFAULT_STREAM = 1  # as __cuda_array_interface__ and the driver both number it
Shape = tuple[int, ...]
Place = Callable[[str, Shape], DeviceArray]  # gives the array for an output of that name and shape
Call = Callable[[DeviceArray, Place], None]
log = logging.getLogger("ccfftool")


class Engine(ABC):
    fixed_batch: int | None

    @abstractmethod
    def prepare(self, shape: Shape, stream: GpuStream) -> Call:
        """A function that queues one pass of that shape on the stream."""

    def keep_compiled(self) -> None:  # noqa: B027
        """Called after a shape's first pass, which may have compiled kernels."""

    def record(self, launch: Callable[[], None], stream: GpuStream) -> Callable[[], None]:
        return stream.driver.record(launch, stream.handle)


def canvas_side(size: Size) -> int:
    """Engines are built for square canvases whose sides are powers of two, and all within them."""
    return max(64, 1 << (max(size) - 1).bit_length())


def padded(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12...: few sizes, so that few graphs are recorded."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


@dataclass
class _Plan:
    launch: Callable[[], None]
    outputs: dict[str, DeviceArray]
    replay: Callable[[], None] | None = None


class GpuBackend(Backend):
    helpers_after = 32

    def __init__(
        self, devices: tuple[int, ...], workers: int, driver: "Driver | None" = None
    ) -> None:
        if driver is None:
            from .cuda import Driver

            driver = Driver(devices[0])
        self.driver, self.devices, self.limits = driver, devices, LIMITS
        # While a graph is being recorded, no other thread may free memory or wait for the device.
        self._setup, self._undisturbed = RLock(), 0
        self._streams: LifoQueue[GpuStream] = LifoQueue()
        with driver:
            for _ in range(min(workers, STREAMS)):
                self._streams.put(GpuStream(driver, self._setup))

    @abstractmethod
    def engine(self, model: Model) -> Engine: ...

    @abstractmethod
    def fingerprint(self, model: Model) -> str:
        """Changes whenever the model's engine needs checking again."""

    def load(self, model: Model) -> Network:
        with self.driver, self._setup:
            network = partial(self._run, self.engine(model))
        selfcheck.check_once(model, network, self, f"{self.name} {self.fingerprint(model)}")
        return network

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        stream = self._streams.get()
        try:
            with self.driver:
                try:
                    yield stream
                except MemoryError:
                    stream.empty()
                    raise
        finally:
            self._streams.put(stream)

    def canvas(self, size: Size) -> Size:
        return canvas_side(size), canvas_side(size)

    def canvases(self, size: Size) -> int:
        return max(1, self.limits.canvas_pixels // canvas_side(size) ** 2)

    def adopt(self, array: object) -> Array:
        adopted = DeviceArray.of(array)
        with self.driver:
            if adopted.nbytes and not self.driver.holds(adopted.address):
                raise PhotoError(f"the array is not on GPU {self.driver.ordinal}")
            self.driver.wait(array.__cuda_array_interface__.get("stream") or DEFAULT_STREAM)  # type: ignore[attr-defined]
        return adopted

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        with self._setup:
            self._undisturbed += 1
        try:
            yield
        finally:
            with self._setup:
                self._undisturbed -= 1

    def helpers(self, most: int) -> list[Callable[[], Backend]]:
        with self.driver:
            room = self.driver.memory()[0] // HELPER_BYTES * len(self.devices)
        # The first device has this process too, so the others come first.
        places = [self.devices[(n + 1) % len(self.devices)] for n in range(min(most, room))]
        return [partial(type(self), (device,), 1) for device in places]

    def shrink(self) -> bool:
        before, self.limits = self.limits, self.limits.scaled(0.5)
        return before.faces > 1

    def _run(self, engine: Engine, batch: Array, stream: Stream) -> dict[str, Array]:
        assert isinstance(stream, GpuStream)
        count = len(batch)
        step = engine.fixed_batch or padded(count)
        batch = batch.rows(0, -(-count // step) * step)
        if batch.nbytes > batch.owner.size:
            raise PhotoError(f"a model's fixed batch of {step} is too large for the GPU back ends")
        key = engine, batch.address, batch.shape
        if plan := stream.plans.pop(key, None):
            (plan.replay or plan.launch)()
            if not plan.replay:
                plan.replay = self._recorded(engine, plan, stream)
        else:
            with self._setup:
                plan = _planned(engine, batch, step, stream)
                if len(stream.plans) >= PLANS:
                    stream.driver.wait(stream.handle)
                    del stream.plans[next(iter(stream.plans))]
        stream.plans[key] = plan  # last, as the most recently used
        return {name: output[:count] for name, output in plan.outputs.items()}

    def _recorded(
        self, engine: Engine, plan: _Plan, stream: GpuStream
    ) -> Callable[[], None] | None:
        """Any wait for the whole device spoils a recording: the caller's, or a finaliser's."""
        with self._setup:
            if not self._undisturbed:
                return None
            collecting = gc.isenabled()
            gc.disable()
            try:
                return engine.record(plan.launch, stream)
            except (CcffError, MemoryError) as error:
                log.info("A network will run without a CUDA graph: %s", error)
                return plan.launch
            finally:
                if collecting:
                    gc.enable()


def _planned(engine: Engine, batch: DeviceArray, step: int, stream: GpuStream) -> _Plan:
    """Run the batch once, which settles where its outputs lie."""
    call, outputs = engine.prepare((step, *batch.shape[1:]), stream), {}

    def place(start: int, name: str, shape: Shape) -> DeviceArray:
        if name not in outputs:
            outputs[name] = stream.buffer(f"{id(engine)}.{name}", (len(batch), *shape[1:]))
        return outputs[name].rows(start, step)

    def launch() -> None:
        for start in range(0, len(batch), step):
            call(batch.rows(start, step), partial(place, start))

    launch()
    engine.keep_compiled()
    return _Plan(launch, outputs)
